import { grad, jit } from 'eagerd/client';
import t from 'tap';
import { anyServer } from '../support.js';
import { inScope, items } from './support.js';

const server = await anyServer(t);
const devicesOf = (tensors) =>
  Promise.all(tensors.map(async (tensor) => (await tensor.describe()).device.split('device:')[1]));
const square = ({ mul }, x) => mul(x, x);

/** Each CPU device is a process, so these share one session. */
async function devices(t, outer, session) {
  const test = (name, body) => t.test(name, (t) => outer.scope((scope) => body(t, scope).then(() => undefined)));
  const both = await session.createDevice('PARALLEL:0', { kind: 'parallel', devices: ['CPU:0', 'CPU:1'] });

  await test('on places what it makes, and leaves its scope alone', async (t, scope) => {
    const second = scope.on('CPU:1');
    const x = scope.tensor(3);
    const negate = second.trace([{ dtype: 'float32', shape: [] }], ({ neg }, [input]) => neg(input));
    const placed = [
      second.tensor(1),
      second.variable(x),
      second.neg(x),
      second.call(negate, [x])[0],
      second.scope(({ neg }) => neg(x)),
      scope.tensor(1, { device: 'CPU:1' }),
      scope.variable(1, { device: 'CPU:1' }),
      scope.copy(x, 'CPU:1'),
    ];
    t.strictSame(await devicesOf(placed), Array(8).fill('CPU:1'));
    t.strictSame(await items(placed), [1, 3, -3, -3, -3, 1, 1, 3]);
    const others = [
      scope.neg(x),
      second.neg(x, { device: 'CPU:0' }),
      second.on(null).neg(x),
      scope.call(negate, [x])[0],
    ];
    t.strictSame(await devicesOf(others), Array(4).fill('CPU:0'));
  });

  await test('a placed scope ends with the scope that it came from', async (t, { scope }) => {
    let second, dropped;
    const kept = scope(({ on }) => {
      second = on('CPU:1');
      dropped = second.tensor(1);
      return second.neg(dropped);
    });
    t.equal(await kept.item(), -1);
    await t.rejects(dropped.item(), /was released/);
    t.throws(() => second.tensor(1), /scope has ended/);
  });

  await test("a gradient ends on its source's device", async (t, { on, tensor }) => {
    const x = tensor(3);
    const slopes = [
      grad(square)(on('CPU:1'), x),
      grad((scope, input) => square(scope, scope.copy(input, 'CPU:1')))(on(null), x),
      grad(square)(on(both), x),
    ];
    t.strictSame(await items(slopes), [6, 6, 12]);
    t.strictSame(await devicesOf(slopes), Array(3).fill('CPU:0'));
  });

  await test("jit runs on its caller's device with one trace, but for what it places itself", async (t, {
    on,
    tensor,
  }) => {
    let traces = 0;
    const step = jit((scope, x) => {
      traces++;
      return [scope.neg(x), square(scope.on('CPU:1'), x), scope.copy(x, 'CPU:0')];
    });
    const outputs = ['CPU:1', 'CPU:0'].flatMap((device) => step(on(device), tensor(3)));
    t.strictSame(await items(outputs), [-3, 9, 3, -3, 9, 3]);
    t.strictSame(await devicesOf(outputs), ['CPU:1', 'CPU:1', 'CPU:0', 'CPU:0', 'CPU:1', 'CPU:0']);
    t.equal(traces, 1);
    step.release();
  });

  await test('a packed handle gives each device its own component', async (t, { on, pack, unpack, tensor }) => {
    const packed = pack([tensor(1), on('CPU:1').tensor(2)]);
    t.strictSame(await items([on('CPU:0').neg(packed), on('CPU:1').neg(packed)]), [-1, -2]);
    t.strictSame(await devicesOf(unpack(packed, 2)), ['CPU:0', 'CPU:1']);
  });

  await test('a parallel device reduces, and jit takes components of different shapes', async (t, { on }) => {
    const parallel = on(both);
    const { pack, unpack, allReduce, tensor } = parallel;
    t.strictSame(await items(unpack(allReduce(pack([1, 2]), { reduction: 'mean' }), 2)), [1.5, 1.5]);
    const sum = (scope, x) => scope.allReduce(scope.reduceSum(x));
    const total = jit(sum, { inputs: [{ dtype: 'float32', shape: ['count'] }] });
    const undeclared = jit(sum);
    const uneven = pack([tensor([1, 2], { device: 'CPU:0' }), tensor([3, 4, 5], { device: 'CPU:1' })]);
    t.strictSame(await items(unpack(total(parallel, uneven), 2)), [15, 15]);
    await t.rejects(undeclared(parallel, uneven).item(), /differ in shape/);
    for (const each of [total, undeclared]) each.release();
  });

  await test('a mistake names its cause', async (t, scope) => {
    const { on, copy, pack, unpack, tensor } = scope;
    await t.rejects(session.createDevice('ODD:0', { kind: 'odd', devices: ['CPU:0'] }), /"odd"/);
    for (const [make, message] of [
      [() => on('CPU:7').tensor(1), /CPU:7/],
      [() => copy(tensor(1), 'CPU:7'), /CPU:7/],
      [() => on(both).pack([1, 2, 3]), /2 components/],
      [() => unpack(on(both).tensor(1), 3)[0], /2 components/],
    ]) {
      const failed = make();
      await t.rejects(session.sync(), message);
      await t.rejects(failed.item(), message);
    }
    const x = tensor(1);
    t.throws(() => on(1), /name of a device/);
    t.throws(() => copy(x), /name of a device/);
    t.throws(() => copy([1], 'CPU:1'), /takes a tensor/);
    t.throws(() => pack(x, x), /takes an array/);
    t.throws(() => unpack(x), /number of its components/);
    t.throws(() => jit((inner, input) => inner.pack([input]))(scope, x), /being traced cannot pack/);
    t.throws(() => jit((inner, input) => inner.unpack(input, 2))(scope, x), /being traced cannot unpack/);
  });
}

t.test('devices', inScope(server, devices, { cpuDevices: 2 }));
