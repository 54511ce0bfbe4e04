import t from 'tap';
import { MemoryWatch } from '../../dist/runtime/devices/memory-watch.js';
import { Quota } from '../../dist/runtime/quota.js';
import { enqueue, eventually, op, queue, read, release, serve, traced, variable } from '../support.js';

const MiB = 2 ** 20;
const fill = (name, bytes, rest) => op('ConstantOfShape', [[bytes / 4]], [name], rest);

t.test("a tenant's sessions and shared objects count together", async (t) => {
  const flags = ['--max-session-bytes', 40 * MiB, '--max-tenant-bytes', 48 * MiB, '--engines', 1, '--max-engines', 2];
  const server = await serve(t, flags.map(String));
  const [first, second] = [await server.session(), await server.session()];
  const overTenant = { status: 429, error: { reason: 'LIMIT_EXCEEDED', message: /--max-tenant-bytes/ } };
  async function hasRoomFor(bytes, what) {
    t.match(await second.run(fill('$fits', bytes)), { status: 200 }, what);
    t.match(await second.run(fill('$over', bytes + 1024)), overTenant, what);
  }

  await first.run(fill('large', 40 * MiB - 8));
  await hasRoomFor(8 * MiB - 512, 'beside another session');
  t.match(await server.run(fill('x', 9 * MiB)), overTenant, 'a sessionless request counts too');

  t.test('a large output is refused before it is made', async (t) => {
    const sizes = traced(
      'f',
      { row: ['float32', 'n'] },
      [op('Unsqueeze', ['row', [1]], ['column']), op('Add', ['row', 'column'], ['y'])],
      'y',
    );
    const called = [sizes, fill('$row', 4 * 3000), { type: 'call', function: 'f', inputs: ['$row'] }];
    for (const commands of [fill('x', 36_000_000), called]) {
      t.match((await second.run(commands)).error, { message: /--max-tenant-bytes.* 36000000 more were needed/ });
    }
    t.match((await first.run(fill('x', 32 * MiB))).error, { message: /--max-session-bytes.* 33554432 more were/ });
    await second.run(release('f'));
  });

  t.test('each thing gives its room back', async (t) => {
    await second.run(fill('$x', MiB), variable('v', '$x', { shared: 'v' }), release('v'));
    await second.run(fill('$x', MiB), queue('q', 1, { shared: 'q' }), enqueue('q', ['$x']), release('q'));
    await hasRoomFor(6 * MiB - 512, 'beside a shared variable and a queue');
    t.match(await second.run(fill('$x', 4 * MiB), variable('w', '$x', { shared: 'w' })), overTenant);
    for (const path of ['/v1/variables/v', '/v1/queues/q']) await server.call('DELETE', path);

    await second.run({ type: 'profile.start' }, Array(8).fill(op('Neg', [1], ['$x'], { replace: true })));
    t.match(await second.run(fill('$x', 8 * MiB - 512)), overTenant, 'a profile counts');
    await second.run({ type: 'profile.stop' });
    await hasRoomFor(8 * MiB - 512, 'once they are gone');

    const third = await server.session();
    await third.run({ type: 'profile.start' }, fill('x', 4 * MiB));
    await third.close();
    await hasRoomFor(8 * MiB - 512, 'once a session is closed');

    process.kill(server.engines[0], 'SIGKILL');
    await eventually(async () => (await first.run(read('large', { encoding: 'base64' }))).error);
    await first.run(release('large'), fill('small', 10 * MiB));
    await hasRoomFor(38 * MiB - 512, 'once an engine has died');
  });
});

t.test('an engine that swells during one step is stopped', async (t) => {
  const run = { work: { kind: 'run' }, outputs: [{}] };
  const call = (weightBytes) => ({ work: { kind: 'call', model: { weightBytes } }, outputs: [{}] });
  function verdict(step, growth, { room = 100 * MiB, sent = 0, isShort = false, isSame = true } = {}) {
    const tenant = new Quota(room, 'The tenant', '--max-tenant-bytes');
    const quota = new Quota(1000 * MiB, 'A session', '--max-session-bytes', tenant);
    const state = { step: { ...step, quota }, resident: 900 * MiB, sent: 0 };
    const watch = new MemoryWatch(
      {
        step: () => state.step,
        residentBytes: () => state.resident,
        traffic: () => ({ sent: state.sent, read: state.sent }),
        swelled: (message) => (state.message = message),
      },
      50 * MiB,
      () => isShort,
    );
    watch.look();
    watch.look();
    Object.assign(state, {
      resident: state.resident + growth * MiB,
      sent,
      step: isSame ? state.step : { ...state.step },
    });
    watch.look();
    return state.message;
  }
  t.equal(verdict(run, 712), undefined, 'its scratch, and twice the room');
  t.match(verdict(run, 713), /--max-tenant-bytes/);
  t.match(verdict(call(0), 2513, { room: Infinity }), /--max-session-bytes/);
  t.match(verdict(run, 913, { room: Infinity }), /--max-tensor-bytes/);
  t.equal(verdict(call(0), 913, { room: Infinity }), undefined, 'a function holds many tensors');
  t.match(verdict(call(0), 513, { isShort: true }), /the machine/);
  t.equal(verdict(call(0), 512, { isShort: true }), undefined, 'it is not the cause of the shortage');
  t.equal(verdict(run, 1500, { sent: 1000 * MiB }), undefined, 'an upload is arriving');
  t.equal(verdict(call(300 * MiB), 1500), undefined, 'a model is being compiled');
  t.equal(verdict({ ...run, reservedBytes: 150 * MiB }, 900), undefined, 'room was kept for it');
  t.equal(verdict(run, 1500, { isSame: false }), undefined, 'the step has finished');
});
