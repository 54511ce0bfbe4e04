import { exhausted, type EagerError } from '../protocol/errors.js';

/** A running total of bytes with a limit. What it holds also counts towards its parent's. */
export class Quota {
  used = 0;

  constructor(
    private readonly limit: number,
    private readonly holders: string,
    readonly flag: string,
    private parent?: Quota,
  ) {}

  /** How many more bytes fit. It is negative once a limit is passed. */
  get room(): number {
    const own = this.limit - this.used;
    return this.parent ? Math.min(own, this.parent.room) : own;
  }

  /** The one that has the least room: itself, or one above it. */
  get tightest(): Quota {
    return this.parent && this.parent.room < this.limit - this.used ? this.parent.tightest : this;
  }

  add(bytes: number): void {
    this.used += bytes;
    this.parent?.add(bytes);
  }

  /** What is given back was within the limit once, and others may have taken its room since. */
  refusal(bytes: number, isGivenBack = false): EagerError | undefined {
    if (this.used + bytes <= this.limit * (isGivenBack ? 2 : 1)) return this.parent?.refusal(bytes, isGivenBack);
    const sizes = bytes > 0 ? `${this.used} are held, and ${bytes} more were needed` : `${this.used} were needed`;
    return exhausted(`${this.holders} may hold ${this.limit} bytes (${this.flag}). ${sizes}.`);
  }

  check(bytes: number, isGivenBack = false): void {
    const refusal = this.refusal(bytes, isGivenBack);
    if (refusal) throw refusal;
  }

  /** Gives the parent all of its room back, whatever is freed here later. */
  close(): void {
    this.parent?.add(-this.used);
    this.parent = undefined;
  }
}
