import type { Buffers } from '../runtime/buffers.js';
import { requestEnded } from './execute.js';

/** What one request holds of its tenant's buffers: first its body, and then its reply. */
export class Ticket {
  bytes = 0;
  #hasEnded = false;

  constructor(private readonly buffers: Buffers) {}

  hold(bytes: number): void {
    if (this.#hasEnded) return;
    this.buffers.add(bytes - this.bytes);
    this.bytes = bytes;
  }

  /** For a body whose length is not known ahead. It throws if there is no room. */
  grow(bytes: number): void {
    if (this.#hasEnded) throw requestEnded;
    const refusal = this.buffers.refusal(this.bytes);
    if (refusal) throw refusal;
    this.hold(this.bytes + bytes);
  }

  end(): void {
    this.hold(0);
    this.#hasEnded = true;
  }
}
