import { LRUCache } from 'lru-cache';
import type { HostTensor } from '../../protocol/tensor.js';
import type { MessageWriter } from '../engine/pipe.js';
import type { Request } from '../engine/wire.js';
import type { Model } from '../functions/model.js';
import { precautionsFor } from '../functions/precautions.js';

const cacheBytes = 4 * 2 ** 30;
/** What a model is charged besides its weights, for its threads and its arena. */
const overheadBytes = 32 * 2 ** 20;

export const asTensor = (data: Uint8Array): HostTensor => ({ dtype: 'uint8', shape: [data.length], data });

/** Which models one engine has. One that was dropped is sent again when it is next needed. */
export class LoadedModels {
  readonly #models: LRUCache<Model, true>;

  /** On a GPU, models that are merely cached leave half of its memory to tensors. */
  constructor(
    private readonly requests: MessageWriter<Request>,
    flushSoon: () => void,
    gpuBytes = Infinity,
  ) {
    const maxSize = Math.min(cacheBytes, Math.ceil(gpuBytes / 2));
    this.#models = new LRUCache({
      maxSize,
      // However large they are, a function and its backward pass fit together.
      sizeCalculation: (_, model) => Math.min(overheadBytes + model.weightBytes, Math.ceil(maxSize / 4)),
      dispose: (_, model) => {
        model.caches.delete(this);
        requests.add({ kind: 'drop', model: model.number });
        flushSoon();
      },
    });
  }

  numberOf(model: Model): number {
    const { number, weightBytes } = model;
    if (this.#models.get(model)) return number;
    const precautions = precautionsFor(model);
    this.#models.set(model, true);
    model.caches.add(this);
    this.requests.addWithTensor(asTensor(model.encode()), (bytes) => ({
      kind: 'model',
      number,
      bytes,
      weightBytes,
      precautions,
    }));
    return number;
  }

  forget(model: Model): void {
    this.#models.delete(model);
  }

  close(): void {
    this.#models.clear();
  }
}
