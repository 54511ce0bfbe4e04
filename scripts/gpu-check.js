/** Checks a GPU: runs the conformance cases on it, times ResNet-50 there and on the CPU, and tries clustering. */
import assert from 'node:assert/strict';
import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpus } from 'node:os';
import { fileURLToPath } from 'node:url';
import { connect } from 'eagerd/client';
import { compareClustering } from './clustered.js';
import { caseCommand } from './onnx-cases.js';
import { gpuOption, startGpuServer } from './gpu-server.js';

const program = caseCommand('npm run gpu-check --')
  .addOption(gpuOption('the provider').default('cuda'))
  .option('--batch <count>', 'the images in one call', Number, 16)
  .parse();
const { gpu, only, batch } = program.opts();
if (!(Number.isInteger(batch) && batch > 0)) program.error('error: --batch must be a whole number above 0.');

const images = { dtype: 'float32', shape: [batch, 3, 224, 224] };
/** Each stage's inner channels, blocks and stride. */
const stages = [
  [64, 3, 1],
  [128, 4, 2],
  [256, 6, 2],
  [512, 3, 2],
];
const timedCalls = 7;

/** ResNet-50 with random weights, and with its batch normalisations folded away. */
function exportResNet(session) {
  return session.scope(({ randomNormal, trace }) => {
    const layer = (inputs, outputs, size, stride = 1, gain = 2) => {
      const weights = randomNormal({
        shape: [outputs, inputs, size, size],
        scale: Math.sqrt(gain / (inputs * size ** 2)),
      });
      const attributes = { pads: new Array(4).fill(size >> 1), strides: [stride, stride] };
      return ({ conv }, features) => conv(features, weights, attributes);
    };
    const stem = layer(3, 64, 7, 2);
    let channels = 64;
    const blocks = stages.flatMap(([inner, length, firstStride]) =>
      Array.from({ length }, (_, position) => {
        const [inputs, stride] = [channels, position === 0 ? firstStride : 1];
        channels = 4 * inner;
        const path = [layer(inputs, inner, 1), layer(inner, inner, 3, stride), layer(inner, channels, 1, 1, 0.1)];
        return { path, shortcut: position === 0 ? layer(inputs, channels, 1, stride) : (_, features) => features };
      }),
    );
    const head = randomNormal({ shape: [channels, 1000], scale: channels ** -0.5 });

    return trace({ images }, (scope, { images }) => {
      const { add, flatten, globalAveragePool, matMul, maxPool, relu } = scope;
      let features = maxPool(relu(stem(scope, images)), { kernel_shape: [3, 3], strides: [2, 2], pads: [1, 1, 1, 1] });
      for (const { path, shortcut } of blocks) {
        const change = path.reduce((value, next, at) => next(scope, at > 0 ? relu(value) : value), features);
        features = relu(add(change, shortcut(scope, features)));
      }
      return { scores: matMul(flatten(globalAveragePool(features)), head) };
    }).export();
  });
}

/** From sending the images to having the scores, after a first call that compiles. There is no soft placement. */
async function timeOn(session, model, pixels, device) {
  const call = () => session.scope(async (scope) => (await scope.call(model, [pixels], { device })[0].read()).data);
  const scores = await call();
  const times = [];
  while (times.length < timedCalls) {
    const start = performance.now();
    await call();
    times.push(performance.now() - start);
  }
  return { scores, milliseconds: times.sort((first, second) => first - second)[timedCalls >> 1] };
}

/** CUDA and nvidia-smi number cards differently, so this asks which one the engine is using. */
function cudaCardOf(engine) {
  const query = (what) =>
    String(execFileSync('nvidia-smi', [what, '--format=csv,noheader']))
      .trim()
      .split('\n');
  const inUse = query('--query-compute-apps=pid,gpu_name').find((line) => line.startsWith(`${engine},`));
  return inUse?.replace(/^\d+, /, '') ?? [...new Set(query('--query-gpu=name'))].join(' or ');
}

const server = await startGpuServer(gpu).catch(({ message }) => program.error(message));
const session = await connect(server.url, { seed: 1 });
const model = await session.importFunction(await exportResNet(session));
const pixels = await session.scope(({ randomNormal }) => randomNormal({ shape: images.shape }).read());
const [onGpu, onCpu] = [await timeOn(session, model, pixels, 'GPU:0'), await timeOn(session, model, pixels, 'CPU:0')];
const { devices } = await (await fetch(`${server.url}/v1/devices`)).json();
const card = gpu === 'cuda' ? cudaCardOf(server.engines.at(-1)) : devices.find(({ type }) => type === 'GPU').gpu.model;
await session.close();

const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
const error = largest(onGpu.scores.map((score, at) => score - onCpu.scores[at])) / largest(onCpu.scores);
console.log(`ResNet-50, float32, a batch of ${batch}, the median of ${timedCalls} calls:`);
console.log(`  ${onGpu.milliseconds.toFixed(1)} ms on ${card ?? 'an adapter that gives no name'}, through ${gpu}`);
console.log(`  ${onCpu.milliseconds.toFixed(1)} ms on ${cpus()[0]?.model}`);
console.log(`  The scores differ by ${error.toExponential(1)} of the largest.`);

const { on, off, error: clusteringError } = await compareClustering(server.url, 'GPU:0');
console.log(`A recurrent layer of ${on.ops} eager ops, of which ${on.clusteredOps} ran in a cluster:`);
console.log(`  ${on.milliseconds.toFixed(1)} ms with clustering, and ${off.milliseconds.toFixed(1)} ms without`);
console.log(`  The results differ by ${clusteringError.toExponential(1)} of the largest.`);

const conformance = [fileURLToPath(new URL('conformance.js', import.meta.url)), program.processedArgs[0]];
const flags = ['--url', server.url, '--device', 'GPU:0', ...(only ? ['--only', only] : [])];
const [status] = await once(spawn(process.execPath, [...conformance, ...flags], { stdio: 'inherit' }), 'exit');
await server.stop();
assert.ok(error < 1e-3, "The GPU's scores are not the CPU's.");
assert.ok(on.clusteredOps > 0, 'No cluster ran on the GPU.');
assert.ok(clusteringError < 1e-4, 'Clustering changed the results.');
process.exitCode = status ?? 1;
