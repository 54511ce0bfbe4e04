/** The GPU device, through WebGPU on Mesa's software adapter. */
import { spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import t from 'tap';
import { explainProbe } from '../../dist/runtime/devices/find-gpus.js';
import { compareClustering } from '../../scripts/clustered.js';
import { lavapipe } from '../../scripts/gpu-server.js';
import { cli } from '../../scripts/server-process.js';
import { call, importModel, model, node, weight } from '../models.js';
import { compareSeeds } from '../runtime/engine/equivalence.js';
import { openProfiled } from '../runtime/engine/profiled.js';
import {
  assign,
  cpu,
  eventually,
  gradient,
  M,
  MM,
  op,
  put,
  release,
  serve,
  serveCluster,
  tape,
  tensor,
  traced,
  variable,
} from '../support.js';

const gpu = cpu.replace('CPU', 'GPU');
const MiB = 2 ** 20;
const env = { ...lavapipe(), SECRET: 'of the server' };
const server = await serve(t, ['--gpu', 'webgpu', '--gpu-memory', String(512 * MiB)], { env });

async function open(t, options) {
  const session = await server.session({ device: 'GPU:0', ...options });
  t.teardown(session.close);
  /** The last command's result, or its first output, or the error. */
  const last = async (...commands) => {
    const { error, results } = await session.run(...commands);
    return error ?? results.at(-1).outputs?.[0] ?? results.at(-1);
  };
  return { ...session, last };
}
const fetched = (name, inputs, attrs, rest) => op(name, inputs, undefined, { attrs, fetch: true, ...rest });
const describe = (name) => ({ type: 'describe', name });
const listed = async () => (await server.call('GET', '/v1/devices')).devices[1];
const filled = (name, count) => op('Expand', [tensor('float32', [1], [1]), [count]], [name]);
const untilResident = (bytes) => eventually(async () => (await listed()).gpu.residentBytes === bytes);
const missing = { code: 'UNIMPLEMENTED', reason: 'KERNEL_MISSING' };

t.test('an engine starts at the first use of the GPU, and sees only the variables that it needs', async (t) => {
  t.match(await listed(), { name: gpu, type: 'GPU', bytes: 0, gpu: { provider: 'webgpu', model: /llvmpipe/ } });
  const variablesOf = (pid) => readFileSync(`/proc/${pid}/environ`, 'utf8');
  const gpuEngines = () => server.engines.filter((pid) => variablesOf(pid).includes('VK_DRIVER_FILES'));
  const session = await open(t);
  t.match(await session.last(fetched('Neg', [1.5], {}, { device: 'CPU:0' })), { device: cpu });
  t.strictSame(gpuEngines(), []);
  t.match(await session.last(fetched('MatMul', [M, M])), { device: gpu, data: MM });
  t.equal(gpuEngines().length, 1);
  t.notMatch(variablesOf(gpuEngines()[0]), 'SECRET');
});

t.test('tensors stay on the GPU until they are released, and descriptions say where they are', async (t) => {
  const session = await open(t);
  await session.run(filled('a', MiB), op('Add', ['a', 'a'], ['b']), op('Reshape', ['b', [2, -1]], ['view']));
  await session.run(put('long', tensor('int64', [2 ** 40])), put('text', tensor('string', ['abc'])));
  t.match(await session.last(describe('b')), { device: gpu, backingDevice: gpu, byteLength: 4 * MiB });
  t.match(await session.last(describe('long')), { device: gpu, backingDevice: cpu });
  t.strictSame(await session.values('text'), ['abc']);
  const held = { tensors: 5, bytes: 12 * MiB + 11, hostBytes: 11 };
  t.match((await session.describe()).devices, [{ bytes: 0 }, held]);
  t.match(await listed(), held);
  await untilResident(8 * MiB);
  await session.run(release('a', 'b'));
  await untilResident(4 * MiB);
  t.match(await session.last(fetched('ReduceSum', ['view', [1]])), { data: [MiB, MiB] }, 'a view outlives its source');
  await session.close();
  await untilResident(0);
});

t.test('cached kernels do not hold on to their last outputs', async (t) => {
  const session = await open(t);
  const engine = server.engines.find((pid) => readFileSync(`/proc/${pid}/environ`, 'utf8').includes('VK_DRIVER_FILES'));
  // The software adapter's memory is its process's.
  const used = () => 1024 * /VmRSS:\s*(\d+)/.exec(readFileSync(`/proc/${engine}/status`, 'utf8'))[1];
  await session.run(filled('x', 16 * MiB), fetched('ReduceMax', ['x']));
  const before = used();
  for (const name of ['Neg', 'Abs', 'Floor', 'Ceil', 'Sqrt', 'Relu']) {
    t.match(await session.last(op(name, ['x'], ['$y']), fetched('ReduceMax', ['$y'])), { device: gpu });
  }
  await eventually(() => used() < before + 100 * MiB, 'six outputs of 64 MiB to be freed');
});

t.test('--gpu-memory refuses an op or a put, and nothing else is lost', async (t) => {
  const small = await serve(t, ['--gpu', 'webgpu', '--gpu-memory', String(6 * MiB)], { env });
  const session = await small.session({ device: 'GPU:0' });
  const full = { code: 'RESOURCE_EXHAUSTED', message: /--gpu-memory/ };
  await session.run(filled('a', MiB));
  t.match((await session.run(op('Neg', ['a'], ['b']))).error, full);
  t.match((await session.run(op('Relu', ['a'], ['b']))).error, full);
  const zeros = { dtype: 'float32', shape: [MiB], base64: Buffer.alloc(4 * MiB).toString('base64') };
  t.match((await session.run(put('b', zeros))).error, full);
  t.match((await session.run(fetched('ReduceSum', ['a']))).results[0].outputs[0], { data: [MiB] });
  t.notOk((await session.run(release('a'), put('b', zeros))).error);
});

t.test('what the GPU lacks or gets wrong is refused, or softly placed on the CPU', async (t) => {
  const [hard, soft] = [await open(t), await open(t, { softPlacement: true })];
  const row = tensor('float32', [0, 1, 2, 3, 4]);
  const halves = tensor('float16', new Array(4096).fill(1));
  for (const [command, data] of [
    [fetched('Det', [[[2.5]]]), [2.5]],
    [fetched('Add', [tensor('int64', [2 ** 40]), 1]), [2 ** 40 + 1]],
    [fetched('Neg', [tensor('float64', [0.1])]), [-0.1]],
    [fetched('Slice', [row, [3], [0], [0], [-1]]), [3, 2, 1]],
    [fetched('Pad', [row, [-1, 1]], { mode: 'wrap' }), [1, 2, 3, 4, 1]],
    [fetched('ReduceLogSumExp', [tensor('float32', [500])]), [500]],
    [fetched('Softplus', [tensor('float32', [200])]), [200]],
    [fetched('MatMul', [halves, halves]), [4096]],
    [fetched('Softmax', [tensor('float32', [1, 1, 1, 1], [1, 4, 1])], {}, { opset: 11 }), [0.25, 0.25, 0.25, 0.25]],
    [fetched('ReduceL1', [tensor('float32', [-2])], { noop_with_empty_axes: 1 }), [2]],
    [fetched('ReduceMean', [tensor('int32', [2 ** 30, 2 ** 30, 2 ** 30])]), [2 ** 30]],
  ]) {
    t.match(await hard.last(command), { ...missing, message: /WebGPU/ }, command.op);
    t.match(await soft.last(command), { device: cpu, data }, command.op);
  }
  const body = [op('Det', ['x'], ['y'], { device: 'GPU:0' })];
  const placed = [traced('f', { x: ['float32', 1, 1] }, body, 'y'), call('f', [[[2.5]]], { fetch: true })];
  t.match(await hard.last(placed), missing, "a function's node that asks for the GPU");
  t.match(await soft.last(placed), { device: cpu, data: [2.5] });
  t.match(await soft.last(fetched('Slice', [row, [3], [5]])), { device: gpu, data: [3, 4] });
});

t.test("inputs that the provider's kernels mishandle give the CPU's answers", async (t) => {
  const session = await open(t);
  const none = tensor('float32', [], [0]);
  const column = tensor('float32', [7, 7, 7, 7], [4, 1]);
  t.match(await session.last(fetched('Gemm', [M, M, 1])), { device: gpu, data: MM.map((value) => value + 1) });
  t.match(await session.last(fetched('Softmax', [column], { axis: 0 })), {
    device: gpu,
    data: [0.25, 0.25, 0.25, 0.25],
  });
  t.match(await session.last(op('MatMul', [none, none], ['zero']), describe('zero')), { backingDevice: cpu });
  t.strictSame(await session.values('zero'), [0]);
  const padded = fetched('ScatterND', [column, tensor('int64', [], [0, 2]), none]);
  t.match(
    await session.last(padded),
    { data: [7, 7, 7, 7] },
    "the CPU's kernel is given values, and not a GPU's buffer",
  );
  for (const indices of [[4], tensor('int32', [-5])]) {
    t.match(await session.last(fetched('Gather', [column, indices])), {
      code: 'INVALID_ARGUMENT',
      message: /out of range/,
    });
  }
  const range = fetched('Range', [tensor('float32', ['NaN'], []), 1.5, 1.5]);
  t.match(await session.last(range), { message: /must be finite/ }, 'a guard reads values back');
  t.match(await session.last(filled('huge', 2 ** 31)), { code: 'RESOURCE_EXHAUSTED' });
});

t.test('a function keeps its weights on the GPU, and its faulty nodes off it', async (t) => {
  const session = await open(t);
  const steps = Object.entries({ start: 2, end: -9, axis: 1, step: -1 });
  const reversing = model({
    inputs: { x: ['float32', 1, 256] },
    weights: {
      w: weight('float32', [256, 256], (at) => at % 256),
      ...Object.fromEntries(
        steps.map(([name, value]) => [name, weight('int64', [1], [value * (name === 'end' ? 99 : 1)])]),
      ),
    },
    nodes: [node('MatMul', ['x', 'w'], 'h'), node('Slice', ['h', ...steps.map(([name]) => name)], 'y')],
    outputs: { y: ['float32', 1, 3] },
  });
  await session.run(importModel('f', reversing), op('Expand', [tensor('float32', [1]), [1, 256]], ['x']));
  t.match(await session.last(call('f', ['x'], { outputs: ['y'], fetch: true })), { device: gpu, data: [512, 256, 0] });
  t.match(await session.last(describe('y')), { backingDevice: gpu });
  await session.run(release('x', 'y'));
  await untilResident(256 * 256 * 4 + 32);
  await session.run(release('f'));
  await untilResident(0);
});

t.test("a function's output may be its input, and outlives both", async (t) => {
  const session = await open(t);
  const same = model({
    inputs: { x: ['float32', 2] },
    nodes: [node('Neg', 'x', 'y')],
    outputs: { x: ['float32', 2], y: ['float32', 2] },
  });
  await session.run(
    importModel('f', same),
    put('x', [1.5, 2]),
    call('f', ['x'], { outputs: ['a', 'b'] }),
    release('x', 'f'),
  );
  await session.run(put('other', [8.5, 9]), op('Neg', ['other']));
  t.strictSame(
    [await session.values('a'), await session.values('b')],
    [
      [1.5, 2],
      [-1.5, -2],
    ],
  );
});

t.test('no fusion brings a node back to the GPU', async (t) => {
  const session = await open(t);
  const dense = model({
    inputs: { x: ['float16', 1, 4096], other: ['float32', 1] },
    weights: { w: weight('float16', [4096, 1], () => 1), b: weight('float16', [1], [4]) },
    nodes: [node('MatMul', ['x', 'w'], 'h'), node('Add', ['h', 'b'], 'y'), node('Neg', 'other', 'z')],
    outputs: { y: ['float16', 1, 1], z: ['float32', 1] },
  });
  const ones = tensor('float16', new Array(4096).fill(1), [1, 4096]);
  t.match(await session.last(importModel('f', dense), call('f', [ones, [1]], { fetch: true })), { data: [4100] });
});

t.test('a function with nothing for the GPU does not claim it', async (t) => {
  const commands = [
    traced('f', { x: ['float64', 1] }, [op('Neg', ['x'], ['y'])], 'y'),
    call('f', [[2]], { fetch: true }),
  ];
  t.match(await (await open(t)).last(commands), { ...missing, message: /none of the function's operators/ });
  t.match(await (await open(t, { softPlacement: true })).last(commands), { device: cpu, data: [-2] });
});

t.test('variables, shared ones too, and gradients', async (t) => {
  const [first, second] = [await open(t), await open(t)];
  await first.run(variable('w', tensor('float32', M.flat(), [2, 2])), tape('t'));
  await first.run(op('MatMul', ['w', 'w'], ['y']), op('Relu', ['y'], ['z']));
  t.match(await first.last(gradient('t', ['z'], ['w'], { outputs: ['g'] })), { device: gpu });
  t.strictSame(await first.values('g'), [7, 11, 9, 13]);
  await first.run(assign('w', 'g', 'sub'));
  t.strictSame(await first.values('w'), [-6, -9, -6, -9]);

  await first.run(variable('s', tensor('float32', [1, 2]), { shared: 's', shape: [null] }));
  await second.run(variable('s', undefined, { shared: 's', device: 'CPU:0' }));
  t.match(await first.last(op('Neg', ['s'], ['before'], { fetch: true })), { device: gpu, data: [-1, -2] });
  await second.run(assign('s', [3], 'append'), assign('s', [9], undefined, { indices: [0] }));
  t.match(await first.last(fetched('Neg', ['s'])), { device: gpu, data: [-9, -2, -3] });
});

t.test('a cluster keeps its results on the GPU, frees them, and recovers those that it left out', async (t) => {
  const session = await openProfiled(t, server, { device: 'GPU:0' });
  const resident = (await listed()).gpu.residentBytes;
  const list = (index) => [
    put('$x', tensor('float32', [1, 2])),
    op('Neg', ['$x'], ['a']),
    op('Mul', ['a', '$x'], ['b']),
    op('Add', ['a', 'b'], ['c']),
    op('Abs', ['c'], ['d'], { replace: true }),
    op('Gather', ['d', index]),
    release('a', 'b', 'c'),
  ];
  await session.untilClustered(list(0));
  t.match(await session.profiled(list(2)), {
    error: { index: 5, message: /out of range/ },
    clusters: [{ omitted: 3 }],
  });
  t.match((await session.run(describe('d'))).results, [{ backingDevice: gpu }]);
  t.strictSame((await Promise.all([...'abcd'].map(session.values))).flat(), [-1, -2, -1, -4, -2, -6, 2, 6]);
  await session.close();
  await eventually(async () => (await listed()).gpu.residentBytes <= resident);
});

t.test('clustering changes no value and no error', async (t) => {
  const { on, off, error } = await compareClustering(server.url, 'GPU:0');
  t.ok(error < 1e-5, `the results differ by ${error}`);
  t.strictSame([on.clusteredOps, off.clusteredOps], [on.ops, 0]);
  const { clusters } = await compareSeeds(t, server, [1, 2, 3], { device: 'GPU:0', softPlacement: true });
  t.ok(clusters > 0);
});

t.test('a server whose GPU cannot be used does not start, and says what is missing', async (t) => {
  const start = (provider, variables) =>
    spawnSync(process.execPath, [cli, 'serve', '--port', '0', '--gpu', provider], {
      env: variables,
      encoding: 'utf8',
      timeout: 60_000,
    });
  t.match(start('webgpu', { ...env, VK_DRIVER_FILES: '/nowhere.json' }), { status: 1, stderr: /no WebGPU adapter/ });
  t.match(start('cuda', {}), { status: 1, stderr: /--gpu cuda cannot be used: .*provider library is not installed/ });

  // These need a CUDA provider to come about, so only the reading of their messages is checked.
  const unopened = (library) =>
    `Failed to load library libonnxruntime_providers_cuda.so with error: ${library}: cannot open shared object file`;
  for (const [output, cause] of [
    [unopened('libcublasLt.so.13'), /^CUDA 13's library libcublasLt.so.13 is not/],
    [unopened('libcudnn.so.9'), /^cuDNN 9's library libcudnn.so.9 is not/],
    [unopened('libcuda.so.1'), /driver is not installed/],
    ['CUDA failure 35: CUDA driver version is insufficient for CUDA runtime version', /driver is missing, or older/],
    ['CUDA failure 100: no CUDA-capable device is detected', /CUDA_VISIBLE_DEVICES/],
  ]) {
    t.match(explainProbe(output), cause);
  }
});

t.test("a gradient on another task's GPU counts each part once, though its sum has to be vetted first", async (t) => {
  const flags = ({ index }) => ['--engines', '1', '--gpu', index === 1 ? 'webgpu' : 'none'];
  const { tasks } = await serveCluster(t, { worker: 2 }, { flags, env });
  const session = await tasks[0].session({ device: '/job:worker/task:1/device:GPU:0' });
  const { results } = await session.run(
    put('w', M),
    tape('t', ['w']),
    op('MatMul', ['w', 'w'], ['y']),
    gradient('t', ['y'], ['w'], { fetch: true }),
  );
  t.match(results.at(-1).outputs[0], { device: `${tasks[1].name}/device:GPU:0`, data: [7, 11, 9, 13] });
});
