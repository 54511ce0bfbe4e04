/** Holds `optimizer.step` to PyTorch's results, which test/integration/optimizers.py wrote into optimizers.json. */
import { readFileSync } from 'node:fs';
import t from 'tap';
import { anyServer, assign, op, read, release, slowChain, tensor, variable } from '../../support.js';

const { steps, parameters, cases } = JSON.parse(readFileSync(new URL('optimizers.json', import.meta.url)));
const names = Object.keys(parameters);
const tolerances = { float32: 2e-6, float64: 1e-13 };

const server = await anyServer(t);

const agree = (left, right, tolerance) =>
  left.length === right.length && left.every((value, index) => Math.abs(value - right[index]) <= tolerance);

/** The results of a list of commands that must succeed. */
async function run(caller, ...commands) {
  const { error, results } = await caller.run(...commands);
  if (error) throw new Error(error.message);
  return results;
}

/** `variables` are the caller's own names for the parameters. */
function step(variables, dtype, settings) {
  const gradients = names.map((name) => `$${name}.gradient`);
  const differentiate = Object.values(parameters).flatMap(({ shape, target }, position) => [
    op('Pow', [variables[position], 3], ['$cube'], { replace: true }),
    op('Sub', ['$cube', tensor(dtype, target, shape)], [gradients[position]]),
  ]);
  return [...differentiate, { type: 'optimizer.step', variables, gradients, state: 'state/', ...settings }];
}

function create(name, dtype, rest) {
  const { start, shape } = parameters[name];
  return { type: 'variable.create', name, value: tensor(dtype, start, shape), ...rest };
}

async function trainPrivate(dtype, settings) {
  const session = await server.session();
  const creations = names.map((name) => create(name, dtype));
  await run(session, creations);
  for (let count = 0; count < steps; count++) await run(session, step(names, dtype, settings));
  const results = await run(session, ...names.map((name) => read(name)));
  await session.close();
  return results;
}

/** Each caller has its own names for the variables, so the optimiser's state can be found only by the shared ones. */
async function trainShared(dtype, settings, model) {
  const sessions = [await server.session(), await server.session()];
  const callers = [...sessions, server];
  const namesOf = (caller) => names.map((name) => `${name}${callers.indexOf(caller)}`);
  const attach = (caller) =>
    namesOf(caller).map((name, position) => ({ type: 'variable.create', name, shared: `${model}/${names[position]}` }));

  await run(server, ...names.map((name) => create(name, dtype, { shared: `${model}/${name}` })));
  for (const session of sessions) await run(session, attach(session));
  for (let count = 0; count < steps; count++) {
    const caller = callers[count % callers.length];
    await run(caller, caller === server ? attach(server) : [], step(namesOf(caller), dtype, settings));
  }
  for (const session of sessions) await session.close();
  const results = await run(server, attach(server), ...namesOf(server).map((name) => read(name)));
  return results.slice(names.length);
}

for (const [sharing, train] of Object.entries({ private: trainPrivate, shared: trainShared })) {
  for (const [dtype, tolerance] of Object.entries(tolerances)) {
    t.test(`${steps} steps on ${sharing} ${dtype} variables agree with PyTorch`, async (t) => {
      for (const [index, [name, { settings, [dtype]: wanted }]] of Object.entries(cases).entries()) {
        const results = await train(dtype, settings, `${dtype}-${index}`);
        t.match(
          results,
          Object.values(parameters).map(({ shape }) => ({ dtype, shape })),
          `${name} keeps the dtype and the shapes`,
        );
        const found = results.flatMap(({ data }) => data);
        t.ok(agree(found, wanted, tolerance), name, { found, wanted });
      }
    });
  }
}

t.test('no two cases end alike, so a setting that is ignored cannot pass', async (t) => {
  const ends = Object.entries(cases);
  for (const [name, { float32: own }] of ends) {
    const alike = ends.filter(([, { float32: other }]) => agree(own, other, 100 * tolerances.float32));
    t.strictSame(Object.keys(Object.fromEntries(alike)), [name]);
  }
});

const adam = (gradient, rest) => ({
  type: 'optimizer.step',
  kind: 'adam',
  variables: ['w'],
  gradients: [gradient],
  learningRate: 0.5,
  state: 'adam/',
  ...rest,
});
const lastRounded = async (...commands) =>
  (await run(server, ...commands)).at(-1).data.map((value) => Number(value.toFixed(2)));
const sharedNames = async (part) =>
  (await server.call('GET', '/v1/variables')).variables.map(({ name }) => name).filter((name) => name.includes(part));

t.test('float16 weights are stepped in float32, where small and large gradients survive', async (t) => {
  const weight = variable('w', tensor('float16', [1, 1, 1]));
  t.strictSame(await lastRounded(weight, adam([0, 1e-3, 3e4]), read('w')), [1, 0.5, 0.5]);
  const clipped = adam([0, 3e4, 4e4], { kind: 'sgd', clipNorm: 1e-3, learningRate: 1000 });
  t.strictSame(await lastRounded(weight, clipped, read('w')), [1, 0.4, 0.2]);
});

t.test('a variable goes on training after rows are appended', async (t) => {
  for (const shared of [undefined, 'growing']) {
    const momentum = { kind: 'sgd', momentum: 0.5, learningRate: 1 };
    const first = [variable('w', [0], { shape: [null], shared }), adam([2], momentum)];
    t.strictSame(await lastRounded(first, assign('w', [0], 'append'), adam([2, 2], momentum), read('w')), [-5, -2]);
  }
});

t.test('shared state is made only by a step that is taken, and is deleted with its variable', async (t) => {
  const weight = variable('w', [1], { shared: 'fleeting' });
  t.match(await server.run(weight, adam([1, 2])), { error: { message: /gradient for "w" has the shape \[2\]/ } });
  t.strictSame(await sharedNames('fleeting'), ['fleeting']);
  await run(server, weight, adam([1]));
  t.equal((await sharedNames('fleeting')).length, 4);
  await server.call('DELETE', '/v1/variables/fleeting');
  t.strictSame(await sharedNames('fleeting'), []);
});

t.test('a step that is waiting survives the release of its state', async (t) => {
  const stream = await (await server.session()).stream();
  const both = { variables: ['w', 'shared'], gradients: ['slow', 'slow'] };
  const variables = [variable('w', 1), variable('shared', 1, { shared: 'waited for' })];
  const executors = ['making', 'freeing'].map((name) => ({ type: 'executor.create', name, async: true }));
  stream.send([...variables, ...executors, { ...adam(1), id: 0 }]);
  await stream.reply(0);
  stream.send(slowChain('slow', 20, { executor: 'making' }));
  stream.send({ ...adam(null, both), id: 1 });
  stream.send({ ...release('adam/w.mean'), executor: 'freeing' });
  t.not((await stream.reply(1)).error?.code, 'INTERNAL');
});

t.test('a read behind a refused update does not see it', async (t) => {
  const session = await server.session({ async: true });
  const late = op(
    'Compress',
    [
      [5, 5, 5],
      [true, true, true],
    ],
    ['three'],
  );
  const { error, results } = await session.run(variable('w', [1, 2]), late, assign('w', 'three'), read('w'));
  t.ok(error, 'it fails', { results });
  const stream = await session.stream();
  stream.send([{ type: 'executor.clear' }, { ...late, replace: true }, assign('w', 'three'), read('w', { id: 1 })]);
  t.notSame((await stream.reply(1)).result?.data, [5, 5, 5]);
});
