/** A tenant's recent `Idempotency-Key`s. A key outlasts its reply, since it is the key that stops an effect from repeating. */
import type { OutgoingHttpHeaders } from 'node:http';
import Denque from 'denque';
import { LRUCache } from 'lru-cache';
import { EagerError } from '../protocol/errors.js';
import { leastKeyMilliseconds, type Limits } from '../protocol/limits.js';

export interface KeptReply {
  status: number;
  headers: OutgoingHttpHeaders;
  body: string | Uint8Array;
}

export interface KeyUse<Run> {
  readonly key: string;
  /** Of the request's path and body. */
  readonly fingerprint: string;
  /** Set until the request has been answered. */
  run: Run | undefined;
  answeredAt: number;
}

/** What a reply is charged besides its body. */
const overhead = 512;

export class IdempotencyKeys<Run> {
  readonly #uses = new Map<string, KeyUse<Run>>();
  /** Oldest first. */
  readonly #answered = new Denque<KeyUse<Run>>();
  readonly #replies: LRUCache<KeyUse<Run>, KeptReply>;
  readonly #usualAge: number;
  readonly #leastAge: number;
  #sweep: NodeJS.Timeout | undefined;

  constructor(private readonly limits: Pick<Limits, 'idempotencyKeys' | 'idempotencyBytes' | 'idempotencySeconds'>) {
    this.#usualAge = 1000 * limits.idempotencySeconds;
    this.#leastAge = Math.min(this.#usualAge, leastKeyMilliseconds);
    this.#replies = new LRUCache({
      maxSize: limits.idempotencyBytes,
      // One reply may not push out all the others.
      maxEntrySize: Math.ceil(limits.idempotencyBytes / 4),
      sizeCalculation: ({ body }) => overhead + Buffer.byteLength(body),
    });
  }

  find(key: string): KeyUse<Run> | undefined {
    return this.#uses.get(key);
  }

  replyTo(use: KeyUse<Run>): KeptReply | undefined {
    return this.#replies.get(use);
  }

  begin(key: string, fingerprint: string, run: Run): KeyUse<Run> {
    const { idempotencyKeys: limit } = this.limits;
    const isFull = (): boolean => Math.max(this.#uses.size, this.#answered.length) >= limit;
    while (isFull()) {
      if (this.#forgetOldest(this.#leastAge)) continue;
      const message = `${limit} Idempotency-Keys are in use or too recent to forget, which is the limit (--max-idempotency-keys).`;
      throw new EagerError('RESOURCE_EXHAUSTED', message, { reason: 'LIMIT_EXCEEDED', retryable: true });
    }
    const use = { key, fingerprint, run, answeredAt: 0 };
    this.#uses.set(key, use);
    return use;
  }

  /** With no reply, the key is free again. */
  end(use: KeyUse<Run>, reply: KeptReply | undefined): void {
    use.run = undefined;
    if (!reply) return void this.#uses.delete(use.key);
    use.answeredAt = Math.round(performance.now());
    this.#answered.push(use);
    this.#replies.set(use, reply);
    this.#sweep ??= setInterval(() => this.#expire(), this.#leastAge / 4).unref();
  }

  #expire(): void {
    while (this.#forgetOldest(this.#usualAge));
    if (this.#answered.length > 0) return;
    clearInterval(this.#sweep);
    this.#sweep = undefined;
  }

  #forgetOldest(leastAge: number): boolean {
    const use = this.#answered.peekFront();
    if (!use || performance.now() - use.answeredAt < leastAge) return false;
    this.#answered.shift();
    this.#replies.delete(use);
    if (this.#uses.get(use.key) === use) this.#uses.delete(use.key);
    return true;
  }
}
