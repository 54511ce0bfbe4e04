import type { MessageWriter } from '../engine/pipe.js';
import type { Request } from '../engine/wire.js';
import type { SharedValue } from '../variables/shared.js';

/** Which version of each shared value one engine has. The engine keeps it under the negative of the value's number. */
export class Replicas {
  readonly #versions = new Map<SharedValue, number>();

  constructor(
    private readonly requests: MessageWriter<Request>,
    private readonly flushSoon: () => void,
  ) {}

  recall(value: SharedValue, output: number): void {
    const { requests } = this;
    const replica = -value.number;
    const patches = value.patchesSince(this.#versions.get(value));
    if (!patches) requests.addWithTensor(value.lend(), (tensor) => ({ kind: 'store', output: replica, tensor }));
    for (const { values, rows } of patches ?? []) {
      requests.addWithTensor(values, (tensor) => ({ kind: 'patch', target: replica, tensor, rows }));
    }
    this.#alias(value, replica, output);
  }

  remember(value: SharedValue, input: number): void {
    this.#alias(value, input, -value.number);
  }

  forget(value: SharedValue): void {
    this.#versions.delete(value);
    this.requests.add({ kind: 'free', tensors: [-value.number] });
    this.flushSoon();
  }

  close(): void {
    for (const value of this.#versions.keys()) value.caches.delete(this);
  }

  #alias(value: SharedValue, input: number, output: number): void {
    this.#versions.set(value, value.version);
    value.caches.add(this);
    this.requests.add({ kind: 'alias', input, output });
    this.flushSoon();
  }
}
