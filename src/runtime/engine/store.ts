import { discard, largeBytes } from '../../protocol/discard.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { applyPatch, type Patch } from '../variables/patch.js';

/** An engine's resident tensors, by id. Several may share one buffer. */
export class TensorStore {
  readonly #tensors = new Map<number, HostTensor>();
  /** How many ids use each large buffer. Small ones are left to the collector. */
  readonly #users = new Map<ArrayBufferLike, number>();

  get(id: number): HostTensor | undefined {
    return this.#tensors.get(id);
  }

  set(id: number, tensor: HostTensor): void {
    const buffer = largeBufferOf(tensor);
    if (buffer) this.#users.set(buffer, (this.#users.get(buffer) ?? 0) + 1);
    this.free(id);
    this.#tensors.set(id, tensor);
  }

  patch(id: number, patch: Patch): void {
    const tensor = this.#tensors.get(id)!;
    const buffer = largeBufferOf(tensor);
    this.set(id, applyPatch(tensor, patch, buffer !== undefined && this.#users.get(buffer) === 1));
  }

  free(id: number): void {
    const tensor = this.#tensors.get(id);
    const buffer = tensor && largeBufferOf(tensor);
    this.#tensors.delete(id);
    if (!buffer) return;
    const users = this.#users.get(buffer)! - 1;
    if (users > 0) return void this.#users.set(buffer, users);
    this.#users.delete(buffer);
    discard(new Uint8Array(buffer));
  }
}

function largeBufferOf({ data }: HostTensor): ArrayBufferLike | undefined {
  return !Array.isArray(data) && data.buffer.byteLength >= largeBytes ? data.buffer : undefined;
}
