/**
 * A short-lived process that runs a convolution on each GPU of a provider, and prints how many there are. When it
 * fails, ONNX Runtime's own account of why is on its standard error.
 */
import type { HostTensor } from '../../protocol/tensor.js';
import { resolveOperation } from '../ops/operation.js';
import { signatureOf } from '../ops/signatures.js';
import { Gpu } from './gpu.js';
import { encodeModel } from './model.js';
import { logErrors } from './onnxruntime.js';
import type { Provider } from './wire.js';

const provider = process.argv[2] as Provider;
/** WebGPU offers the one adapter that it prefers. */
const mostGpus = provider === 'cuda' ? 64 : 1;

const three: HostTensor = { dtype: 'float32', shape: [1, 1, 1, 1], data: Float32Array.of(3) };
const graph = resolveOperation(signatureOf('Conv'), [three, three], {}, [true]);

async function check(index: number): Promise<void> {
  const gpu = await Gpu.open({ provider, index, memoryBytes: Infinity });
  const model = await gpu.load(encodeModel(graph, [three.shape, three.shape]), graph.outputs);
  const [product] = model.run([three, three])[0]!.data;
  if (product !== 9) throw new Error(`It computes 3 × 3 as ${product}.`);
}

logErrors();
let count = 0;
try {
  for (; count < mostGpus; count++) await check(count);
} catch (error) {
  const { message } = error as Error;
  // CUDA numbers the visible GPUs from 0, and this is how it says that there are no more.
  if (count === 0 || !/invalid device/i.test(message)) {
    console.error(`GPU:${count} failed: ${message}`);
    process.exit(1);
  }
}
console.log(count);
process.exit();
