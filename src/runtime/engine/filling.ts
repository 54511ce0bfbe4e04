/** Makes a tensor piece by piece, from the pipe or straight from a file. */
import { closeSync, constants, openSync, readSync } from 'node:fs';
import { discard } from '../../protocol/discard.js';
import { storage, type Dtype, type FixedDtype } from '../../protocol/dtypes.js';
import { EagerError } from '../../protocol/errors.js';
import { bytesOf, elementCount, type FixedData, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { checkMemory } from './output-limits.js';
import type { Extent } from './wire.js';

export function zeros(dtype: Dtype, shape: Shape): HostTensor {
  const Elements = storage[dtype as FixedDtype];
  checkMemory(elementCount(shape) * Elements.BYTES_PER_ELEMENT);
  return { dtype, shape, data: new Elements(elementCount(shape)) };
}

/** Takes a piece of bytes over. */
export function fill({ data }: HostTensor, offset: number, source: Uint8Array | Extent): void {
  const target = bytesOf(data as FixedData).subarray(offset, offset + source.length);
  if (source instanceof Uint8Array) {
    target.set(source);
    return discard(source);
  }
  try {
    readExtent(source, target);
  } catch (error) {
    if (error instanceof EagerError) throw error;
    throw new EagerError('UNAVAILABLE', `It could not be read (${(error as NodeJS.ErrnoException).code}).`);
  }
}

function readExtent({ path, position, length }: Extent, target: Uint8Array): void {
  // After a cancellation the path may stand for anything, even a pipe with no writer.
  const descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK);
  try {
    for (let filled = 0; filled < length;) {
      const count = readSync(descriptor, target, filled, length - filled, position + filled);
      if (count === 0) throw new EagerError('ABORTED', 'It shrank while it was read.', { retryable: true });
      filled += count;
    }
  } finally {
    closeSync(descriptor);
  }
}
