/** What a convolution's backward pass costs beside its forward pass, on the layers of ResNet. */
import assert from 'node:assert/strict';
import { requester } from '../scripts/request.js';

const batch = 16;
const rounds = 7;

const layers = [
  { name: '7×7 stride 2, 3 to 64 at 224²', channels: 3, filters: 64, size: 224, kernel: 7, stride: 2 },
  { name: '3×3, 64 at 56²', channels: 64, size: 56 },
  { name: '3×3, 128 at 28²', channels: 128, size: 28 },
  { name: '3×3, 256 at 14²', channels: 256, size: 14 },
  { name: '3×3, 512 at 7²', channels: 512, size: 7 },
  { name: '3×3 stride 2, 64 to 128 at 56²', channels: 64, filters: 128, size: 56, stride: 2 },
  { name: '1×1, 256 to 64 at 56²', channels: 256, filters: 64, size: 56, kernel: 1 },
  { name: '1×1, 256 to 1024 at 14²', channels: 256, filters: 1024, size: 14, kernel: 1 },
  { name: '1×1 stride 2, 256 to 512 at 56²', channels: 256, filters: 512, size: 56, kernel: 1, stride: 2 },
  { name: '3×3 depthwise, 256 at 28²', channels: 256, size: 28, group: 256 },
];

const op = (name, inputs, output, attrs) => ({ type: 'op', op: name, inputs, outputs: [output], attrs });
const release = (...names) => ({ type: 'release', names });
const median = (values) => values.toSorted((first, second) => first - second)[values.length >> 1];

/** A convolution is linear in each input, so ⟨g, y⟩ = ⟨dx, x⟩ = ⟨dw, w⟩. */
async function checkIdentity(run, name) {
  const dots = [];
  for (const pair of [
    ['g', 'y'],
    ['dx', 'x'],
    ['dw', 'w'],
  ]) {
    const results = await run(
      op('Mul', pair, 'products'),
      op('Cast', ['products'], 'wide', { to: 'float64' }),
      op('ReduceSum', ['wide'], 'dot'),
      release('products', 'wide'),
      { type: 'read', name: 'dot' },
      release('dot'),
    );
    dots.push(results.at(-2).data[0]);
  }
  const agree = dots.every((dot) => Math.abs(dot / dots[0] - 1) < 1e-4);
  assert(agree, `The gradients of ${name} are wrong: the inner products are ${dots.join(', ')}.`);
}

async function measureLayer(run, { name, channels, filters = channels, size, kernel = 3, stride = 1, group = 1 }) {
  const attrs = { pads: new Array(4).fill(kernel >> 1), strides: [stride, stride], group };
  const forward = (output) => op('Conv', ['x', 'w'], output, attrs);
  const backward = {
    type: 'tape.gradient',
    tape: 'tape',
    targets: ['y'],
    sources: ['x', 'w'],
    outputGradients: ['g'],
    outputs: ['dx', 'dw'],
  };
  const time = async (command, ...outputs) => {
    const start = performance.now();
    await run(command, { type: 'sync' });
    const seconds = (performance.now() - start) / 1000;
    await run(release(...outputs));
    return seconds;
  };

  await run(
    op('RandomNormal', [], 'x', { shape: [batch, channels, size, size], seed: 1 }),
    op('RandomNormal', [], 'w', { shape: [filters, channels / group, kernel, kernel], seed: 2 }),
    { type: 'tape.start', name: 'tape', watch: ['x', 'w'], persistent: true },
    forward('y'),
    { type: 'tape.stop', tape: 'tape' },
    // With y for its cotangent the inner products are ‖y‖², far above rounding, and a misplaced tap loses its share.
    op('Identity', ['y'], 'g'),
    backward,
  );
  await checkIdentity(run, name);
  await run(release('dx', 'dw'));

  // The two take turns, so that a slow spell of the machine falls on both.
  const [forwards, backwards] = [[], []];
  while (forwards.length < rounds) {
    forwards.push(await time(forward('again'), 'again'));
    backwards.push(await time(backward, 'dx', 'dw'));
  }
  return { name, forwardSeconds: median(forwards), backwardSeconds: median(backwards) };
}

/** Gives `{ name, forwardSeconds, backwardSeconds }` for each layer. Backward is for both the input and the weight. */
export async function measureConvolutions(url) {
  const request = requester(url);
  const measurements = [];
  for (const layer of layers) {
    const { id } = await request('/v1/sessions', {});
    const session = `/v1/sessions/${id}`;
    const run = async (...commands) => (await request(`${session}/commands`, { commands })).results;
    try {
      measurements.push(await measureLayer(run, layer));
    } finally {
      await request(session, undefined, 'DELETE');
    }
  }
  return measurements;
}
