import { discard, largeBytes } from '../../protocol/discard.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { applyPatch, type Patch } from '../variables/patch.js';
import { GpuTensor } from './gpu-tensor.js';

/** An engine's resident tensors, by id. Several may share one buffer. */
export class TensorStore {
  readonly #tensors = new Map<number, HostTensor>();
  /** How many users have each large buffer. Small ones are left to the collector. */
  readonly #users = new Map<ArrayBufferLike, number>();

  get(id: number): HostTensor | undefined {
    return this.#tensors.get(id);
  }

  set(id: number, tensor: HostTensor): void {
    this.retain(tensor);
    this.free(id);
    this.#tensors.set(id, tensor);
  }

  /** The result is in host memory, and may be the very tensor that was patched, so it must take its place. */
  patched(id: number, patch: Patch): HostTensor {
    const tensor = this.#tensors.get(id)!;
    const { dtype, shape } = tensor;
    if (tensor instanceof GpuTensor) return applyPatch({ dtype, shape, data: tensor.data }, patch, false);
    const buffer = largeBufferOf(tensor);
    return applyPatch(tensor, patch, buffer !== undefined && this.#users.get(buffer) === 1);
  }

  free(id: number): void {
    const tensor = this.#tensors.get(id);
    if (!tensor) return;
    this.#tensors.delete(id);
    this.release(tensor);
  }

  /** Keeps a tensor's bytes as they are, whatever becomes of its ids. */
  retain(tensor: HostTensor): void {
    const buffer = largeBufferOf(tensor);
    if (buffer) this.#users.set(buffer, (this.#users.get(buffer) ?? 0) + 1);
    if (tensor instanceof GpuTensor) tensor.buffer.claim();
  }

  release(tensor: HostTensor): void {
    const buffer = largeBufferOf(tensor);
    if (tensor instanceof GpuTensor) tensor.buffer.release();
    if (!buffer) return;
    const users = this.#users.get(buffer)! - 1;
    if (users > 0) return void this.#users.set(buffer, users);
    this.#users.delete(buffer);
    discard(new Uint8Array(buffer));
  }
}

function largeBufferOf(tensor: HostTensor): ArrayBufferLike | undefined {
  if (tensor instanceof GpuTensor) return undefined;
  const { data } = tensor;
  return !Array.isArray(data) && data.buffer.byteLength >= largeBytes ? data.buffer : undefined;
}
