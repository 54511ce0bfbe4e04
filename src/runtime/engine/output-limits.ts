/** Refuses an output that is too large for a tensor, or for the machine. */
import type { Dtype } from '../../protocol/dtypes.js';
import { exhausted, invalid } from '../../protocol/errors.js';
import { maximumRank } from '../../protocol/limits.js';
import { checkByteLength, type Shape } from '../../protocol/tensor.js';

/** Below this, asking the system how much memory is left costs more than it could save. */
const harmlessBytes = 2 ** 26;

export function checkSize(dtype: Dtype, shape: Shape, byteLength: number, limit: number): void {
  if (shape.length > maximumRank) {
    throw invalid(`The result would have ${shape.length} dimensions, and the limit is ${maximumRank}.`);
  }
  checkByteLength(dtype, shape, byteLength, limit);
}

/** The binding copies each output, so for a moment there are two of it. */
export function checkMemory(bytes: number): void {
  if (bytes > harmlessBytes && 2 * bytes > process.availableMemory()) {
    throw exhausted(`The result takes ${bytes} bytes, twice over while it is made, and that much memory is not free.`);
  }
}
