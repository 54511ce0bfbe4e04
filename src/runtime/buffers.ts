import { EagerError } from '../protocol/errors.js';

/** What a list is charged while it is unfinished: for each byte of its JSON once that is parsed, and for each command. */
export const listCharges = { jsonByte: 16, command: 1024 };
/** A value this small is covered by its command's charge, more or less, and is never refused. */
export const freeValueBytes = 4096;

/** What the server holds on a tenant's behalf between the network and the engines: bodies, lists and unsent replies. */
export class Buffers {
  used = 0;
  readonly #waiters = new Set<() => void>();

  constructor(
    readonly limit: number,
    /** The same count under a higher limit, for other tasks' streams. The lists that fill this may be waiting for them. */
    readonly forTasks?: Buffers,
  ) {}

  get isFull(): boolean {
    return this.used >= this.limit;
  }

  add(bytes: number): void {
    this.used += bytes;
    this.forTasks?.add(bytes);
    if (this.#waiters.size === 0 || this.isFull) return;
    for (const wake of this.#waiters) setImmediate(wake);
    this.#waiters.clear();
  }

  /** Calls back once, when it is no longer full. The returned function takes that back. */
  whenRoom(wake: () => void): () => void {
    this.#waiters.add(wake);
    return () => this.#waiters.delete(wake);
  }

  /** Nothing is refused for bytes of its `own`, so whatever the other limits allow can get through. */
  refusal(own = 0): EagerError | undefined {
    if (this.used - own < this.limit) return undefined;
    return crowded(
      `Unfinished requests and unread replies hold all of their ${this.limit} bytes (--max-buffered-bytes).`,
    );
  }
}

/** For a limit on what is under way, which time will lift. */
export function crowded(message: string): EagerError {
  return new EagerError('RESOURCE_EXHAUSTED', message, { reason: 'LIMIT_EXCEEDED', retryable: true });
}
