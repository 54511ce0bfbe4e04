/** The messages that a named stream has sent, for as long as a new socket may need them. */
import Denque from 'denque';
import type { StreamMessage } from './stream-message.js';

export interface Kept {
  message: StreamMessage;
  /** For a large message, the same with errors in place of its large results. */
  readonly brief: StreamMessage | undefined;
  readonly replyCount: number;
  /** Called when nothing of it is left. */
  readonly onDropped?: (() => void) | undefined;
}

/** What a message is charged besides its own bytes. */
const overhead = 256;

/** What all of a tenant's buffers may hold. The fullest gives way, so that no stream pays for another's large replies. */
export class ReplayBudget {
  bytes = 0;
  readonly buffers = new Set<ReplayBuffer>();

  constructor(private readonly limit: number) {}

  enforce(): void {
    while (this.bytes > this.limit) {
      let fullest: ReplayBuffer | undefined;
      for (const buffer of this.buffers) if (!fullest || buffer.bytes > fullest.bytes) fullest = buffer;
      fullest!.shrink();
    }
  }
}

export class ReplayBuffer {
  bytes = 0;
  replyCount = 0;
  /** How many messages have left it, which is the serial of the last of them. */
  droppedMessages = 0;
  droppedReplies = 0;
  readonly #kept = new Denque<Kept>();
  /** Those that could still make do with their brief form. */
  readonly #large = new Set<Kept>();

  constructor(private readonly budget: ReplayBudget) {}

  get lastSerial(): number {
    return this.droppedMessages + this.#kept.length;
  }

  get messages(): StreamMessage[] {
    return this.#kept.toArray().map(({ message }) => message);
  }

  add(kept: Kept): void {
    kept.message.hold();
    this.#kept.push(kept);
    if (kept.brief) this.#large.add(kept);
    this.replyCount += kept.replyCount;
    this.#charge(overhead + kept.message.byteLength + (kept.brief?.byteLength ?? 0));
    this.budget.enforce();
  }

  /** Large results go first, since a caller can be told which commands lost theirs. */
  shrink(): void {
    const [oldest] = this.#large;
    if (!oldest) return this.dropOldest();
    this.#large.delete(oldest);
    this.#charge(-oldest.message.byteLength);
    oldest.message.letGo();
    (oldest.message = oldest.brief!).hold();
  }

  dropThrough(serial: number): void {
    while (this.droppedMessages < serial && this.#kept.length > 0) this.dropOldest();
  }

  dropOldest(): void {
    const kept = this.#kept.shift()!;
    const briefBytes = this.#large.delete(kept) ? kept.brief!.byteLength : 0;
    this.#charge(-(overhead + kept.message.byteLength + briefBytes));
    this.droppedMessages++;
    this.droppedReplies += kept.replyCount;
    this.replyCount -= kept.replyCount;
    kept.message.letGo();
    kept.onDropped?.();
  }

  #charge(bytes: number): void {
    if (this.bytes === 0) this.budget.buffers.add(this);
    this.bytes += bytes;
    this.budget.bytes += bytes;
    if (this.bytes === 0) this.budget.buffers.delete(this);
  }
}
