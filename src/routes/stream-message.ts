import type { WebSocket } from 'ws';
import type { StreamReply } from '../protocol/commands.js';
import { discard } from '../protocol/discard.js';
import { encodeMessage, fragmentsOf, totalLength } from '../protocol/frames.js';

/** Replies, encoded once. Its large buffers are freed when no write and no replay buffer needs them. */
export class StreamMessage {
  readonly byteLength: number;
  readonly #content: string | readonly Uint8Array[];
  #holders = 0;

  constructor(replies: readonly StreamReply[]) {
    const encoded = encodeMessage(replies);
    this.#content = typeof encoded === 'string' ? encoded : fragmentsOf(encoded);
    this.byteLength = typeof encoded === 'string' ? encoded.length : totalLength(encoded);
  }

  hold(): void {
    this.#holders++;
  }

  letGo(): void {
    if (--this.#holders === 0 && typeof this.#content !== 'string') this.#content.forEach(discard);
  }

  writeTo(socket: WebSocket, onWritten: () => void): void {
    const content = this.#content;
    if (typeof content === 'string') return socket.send(content, onWritten);
    this.hold();
    for (const fragment of content.slice(0, -1)) socket.send(fragment, { fin: false });
    socket.send(content.at(-1)!, (error) => {
      // After an error there is no telling who still has the bytes, so they are left to the collector.
      if (!error) this.letGo();
      onWritten();
    });
  }
}
