import type { Channel } from './channel.js';

/** Keeps messages in order when one of them cannot be written until the server has answered a question. */
export class Outbox {
  #last: Promise<void> = Promise.resolve();
  #turns = 0;

  constructor(private readonly channel: Channel) {}

  get isHolding(): boolean {
    return this.#turns > 0;
  }

  send(commands: readonly unknown[]): void {
    if (!this.isHolding) return this.sendAhead(commands);
    const parcel = this.channel.pack(commands);
    this.hold(() => this.channel.send(parcel));
  }

  /** Passes the messages that are held. */
  sendAhead(commands: readonly unknown[]): void {
    this.channel.send(this.channel.pack(commands));
  }

  /** Runs `turn` once the earlier messages have gone, and holds the later ones until it has finished. It must not fail. */
  hold(turn: () => Promise<void> | void): void {
    this.#turns++;
    this.#last = this.#last.then(turn).then(() => void this.#turns--);
  }
}
