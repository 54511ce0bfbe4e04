/** What kernels cost in time and in memory, whether they are an op's or a cluster's. */
import { broadcasting } from '../ops/traits.js';
import type { Gpu } from './gpu.js';

/** A run that took less than this is not worth a write to the pipe before the next one like it. */
export const quickMilliseconds = 0.5;

/** Waking a kernel's threads costs more than they save on fewer elements than this. It depends on the work for each. */
export function threadedElements(op: string): number {
  if (broadcasting.has(op)) return 2 ** 20;
  return op === 'MatMul' || op === 'Gemm' ? 2 ** 18 : 2 ** 16;
}

const bytes = {
  kernel: 64 * 1024,
  /** It has library handles and an arena of its own on the GPU, so only some dozens are kept. */
  cudaKernel: 2 * 2 ** 20,
  /** Far above its stack, which keeps threads to the hundreds. */
  thread: 256 * 1024,
};

/** What a cache is charged for a compiled graph, besides its nodes. */
export function kernelBytes(gpu: Gpu | undefined, threads: number): number {
  return (gpu?.settings.provider === 'cuda' ? bytes.cudaKernel : bytes.kernel) + (threads - 1) * bytes.thread;
}
