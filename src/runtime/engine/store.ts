import { MessageChannel } from 'node:worker_threads';
import type { HostTensor } from '../../protocol/tensor.js';
import { largeBytes } from './wire.js';

/** An engine's resident tensors, by id. Each owns its buffer. */
export class TensorStore {
  readonly #tensors = new Map<number, HostTensor>();
  /** A buffer that is transferred to a closed port is freed at once, and not whenever the collector next runs. */
  readonly #drain = new MessageChannel().port1;

  constructor() {
    this.#drain.close();
  }

  get(id: number): HostTensor | undefined {
    return this.#tensors.get(id);
  }

  set(id: number, tensor: HostTensor): void {
    this.#tensors.set(id, tensor);
  }

  free(id: number): void {
    const data = this.#tensors.get(id)?.data;
    this.#tensors.delete(id);
    if (data && !Array.isArray(data) && data.byteLength >= largeBytes) {
      this.#drain.postMessage(null, [data.buffer as ArrayBuffer]);
    }
  }
}
