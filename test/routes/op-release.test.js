import t from 'tap';
import { inScope } from '../client/support.js';
import { anyServer, dequeue, enqueue, op, put, queue, release, tensor } from '../support.js';

const server = await anyServer(t);

const asTwoCommands = ({ release: names, ...command }) => (names ? [command, release(...names)] : command);
const outOfRange = (output, rest) => op('Gather', ['x', tensor('int64', 9)], [output], rest);
const sync = { type: 'sync' };

/** Each has lists of commands, and the names that they leave, of which `x` and `y` are there at the start. */
const cases = {
  'it frees its inputs, its own output, and names that are unknown': {
    lists: [[op('Neg', ['x'], ['a'], { release: ['x', 'x', 'none'] }), op('Neg', ['a'], ['b'], { release: ['b'] })]],
    left: ['a', 'y'],
  },
  'a refused op frees nothing, and nor does one after it': {
    lists: [[op('Add', ['x'], ['a'], { release: ['x'] }), op('Neg', ['y'], ['b'], { release: ['y'] })]],
    left: ['x', 'y'],
  },
  'a failure takes back its own release and later ones': {
    lists: [[outOfRange('a', { release: ['x'] }), op('Neg', ['y'], ['b'], { release: ['y'] })]],
    left: ['x', 'y'],
    leftIfAsync: ['a', 'b'],
  },
  'it frees names on a halted executor': {
    lists: [[outOfRange('a'), sync], [op('Neg', ['y'], ['b'], { release: ['y', 'a'] })]],
    left: ['b', 'x'],
  },
};

async function namesAfter(lists, options, rewrite) {
  const session = await server.session(options);
  await session.run(put('x', [1, 2]), put('y', [3, 4]));
  for (const list of lists) await session.run(list.map(rewrite));
  await session.run(sync);
  const { names } = await session.describe();
  await session.close();
  return names.sort();
}

async function checkBothForms(t, lists, options, left) {
  t.strictSame(await namesAfter(lists, options, asTwoCommands), left, 'as a command of its own');
  t.strictSame(await namesAfter(lists, options, (command) => command), left, 'as a field');
}

for (const [title, { lists, left, leftIfAsync = left }] of Object.entries(cases)) {
  t.test(title, async (t) => {
    await checkBothForms(t, lists, {}, left);
    await checkBothForms(t, lists, { async: true }, leftIfAsync);
  });
}

t.test('it frees names when an op that was answered ahead fails, and its list goes on', async (t) => {
  const lists = [
    [queue('q', 1), { type: 'executor.create', name: 'feeder' }],
    [dequeue('q', ['a']), op('Add', ['a'], ['b'], { release: ['x'] }), op('Neg', ['b'], ['c'], { release: ['y'] })],
    [enqueue('q', [1], { executor: 'feeder' })],
  ];
  await checkBothForms(t, lists, { async: true }, ['a', 'b', 'c', 'feeder', 'q']);
});

t.test('a failure on the stream tells which names it left', async (t) => {
  const session = await server.session();
  const stream = await session.stream();
  stream.send([put('x', [1, 2]), outOfRange('a', { release: ['x'] }), { ...sync, id: 1 }]);
  await stream.reply(1);
  t.match(stream.replies[0], { type: 'op', outputs: ['a'], names: ['x'], error: { code: 'INVALID_ARGUMENT' } });
  t.strictSame(await session.values('x'), [1, 2]);
});

t.test(
  'the client sends again the releases that went with a failed op',
  inScope(server, async (t, { tensor, op }) => {
    const [x, spare] = [tensor([1, 2]), tensor([3, 4])];
    await spare.toArray();
    const [failed] = op('Add', [x]);
    spare.release();
    await t.rejects(failed.toArray(), { code: 'INVALID_ARGUMENT' });
  }),
);
