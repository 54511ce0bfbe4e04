import { encodeMessage, join, totalLength } from '../protocol/frames.js';
import type { Socket } from './socket.js';

/** Keeps messages in order when one of them cannot be written until the server has answered a question. */
export class Outbox {
  #last: Promise<void> = Promise.resolve();
  #turns = 0;

  constructor(private readonly socket: Socket) {}

  get isHolding(): boolean {
    return this.#turns > 0;
  }

  send(commands: readonly unknown[]): void {
    if (!this.isHolding) return this.sendAhead(commands);
    // The bytes may be the caller's, who is free to reuse them.
    const message = encodeMessage(commands);
    const copy = typeof message === 'string' ? message : [join(message, new Uint8Array(totalLength(message)))];
    this.hold(() => this.socket.send(copy));
  }

  /** Passes the messages that are held. */
  sendAhead(commands: readonly unknown[]): void {
    this.socket.send(encodeMessage(commands));
  }

  /** Runs `turn` once the earlier messages have gone, and holds the later ones until it has finished. It must not fail. */
  hold(turn: () => Promise<void> | void): void {
    this.#turns++;
    this.#last = this.#last.then(turn).then(() => void this.#turns--);
  }
}
