import { LRUCache } from 'lru-cache';
import type { HostTensor } from '../../protocol/tensor.js';
import type { MessageWriter, Request } from '../engine/wire.js';
import type { Model } from '../functions/model.js';
import { precautionsFor } from '../functions/precautions.js';

const cacheBytes = 4 * 2 ** 30;
/** What a model is charged besides its weights, for its threads and its arena. */
const overheadBytes = 32 * 2 ** 20;

export const asTensor = (data: Uint8Array): HostTensor => ({ dtype: 'uint8', shape: [data.length], data });

/** Which models one engine has. One that was dropped is sent again when it is next needed. */
export class LoadedModels {
  readonly #models = new LRUCache<Model, true>({
    maxSize: cacheBytes,
    // However large they are, a function and its backward pass fit together.
    sizeCalculation: (_, model) => Math.min(overheadBytes + model.weightBytes, cacheBytes / 4),
    dispose: (_, model) => {
      model.caches.delete(this);
      this.requests.add({ kind: 'drop', model: model.number });
      this.flushSoon();
    },
  });

  constructor(
    private readonly requests: MessageWriter<Request>,
    private readonly flushSoon: () => void,
  ) {}

  numberOf(model: Model): number {
    const { number } = model;
    if (this.#models.get(model)) return number;
    const precautions = precautionsFor(model);
    this.#models.set(model, true);
    model.caches.add(this);
    this.requests.addWithTensor(asTensor(model.encode()), (bytes) => ({ kind: 'model', number, bytes, precautions }));
    return number;
  }

  forget(model: Model): void {
    this.#models.delete(model);
  }

  close(): void {
    this.#models.clear();
  }
}
