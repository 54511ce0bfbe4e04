/** Reading a socket with no copy: the system puts each large run of bytes straight into the buffer that keeps it. */
import type { Socket } from 'node:net';

/** Short parts are read into this, many at a time. Each read is copied out at once, so all sockets share it. */
const scratch = new Uint8Array(64 * 1024);
const longestRead = 2 ** 30;

/** Cuts a stream of bytes into parts whose lengths are known ahead, and fills a buffer with each. */
export class Intake {
  #part: Uint8Array;
  #filled = 0;

  /** `parts` yields each buffer that is to be filled next, and is resumed once that is full. None may be empty. */
  constructor(private readonly parts: Iterator<Uint8Array, never>) {
    this.#part = parts.next().value;
  }

  /** Copies what it needs, so the caller may reuse `chunk`. */
  push(chunk: Uint8Array, length = chunk.length): void {
    for (let offset = 0; offset < length;) {
      const copied = Math.min(length - offset, this.#part.length - this.#filled);
      this.#part.set(chunk.subarray(offset, offset + copied), this.#filled);
      offset += copied;
      this.#advance(copied);
    }
  }

  /**
   * Takes all that `socket` reads from now on, and calls `heard` for any bytes at all. The socket's stream gets only
   * what `parts` pushes to it, and reading stops while that is full.
   */
  readFrom(socket: Socket, heard?: (length: number) => void): void {
    const buffer = (): Uint8Array =>
      this.#part.length - this.#filled < scratch.length
        ? scratch
        : this.#part.subarray(this.#filled, this.#filled + longestRead);
    const callback = (length: number, target: Uint8Array): boolean => {
      heard?.(length);
      if (target === scratch) this.push(scratch, length);
      else this.#advance(length);
      return hasRoom(socket);
    };
    if (setOnread(socket, buffer, callback)) return;

    const push = socket.push.bind(socket);
    socket.push = (chunk: Buffer | null) => {
      if (!chunk) return push(chunk);
      heard?.(chunk.length);
      this.push(chunk);
      return hasRoom(socket);
    };
  }

  #advance(length: number): void {
    this.#filled += length;
    if (this.#filled < this.#part.length) return;
    this.#part = this.parts.next().value;
    this.#filled = 0;
  }
}

function hasRoom(socket: Socket): boolean {
  return socket.readableLength < socket.readableHighWaterMark;
}

/**
 * Does what the `onread` option does. Only a socket's constructor takes that, and Node itself constructs the sockets
 * of a server and of a child process. Returns false where a socket's private parts are not those of Node 20 to 26.
 */
function setOnread(
  socket: Socket,
  buffer: () => Uint8Array,
  callback: (length: number, target: Uint8Array) => boolean,
): boolean {
  const symbols = Object.getOwnPropertySymbols(socket);
  const [current, next, onRead] = ['kBuffer', 'kBufferGen', 'kBufferCb'].map((name) =>
    symbols.find(({ description }) => description === name),
  );
  const handle = (socket as { _handle?: { useUserBuffer?: (buffer: Uint8Array) => void } | null })._handle;
  if (!current || !next || !onRead || !handle?.useUserBuffer) return false;
  const first = buffer();
  Object.assign(socket, { [current]: first, [next]: buffer, [onRead]: callback });
  handle.useUserBuffer(first);

  // With `onread`, pausing stops the reads at once, and the socket would not notice that its peer has gone.
  const pause = socket.pause.bind(socket);
  socket.pause = () => {
    pause();
    if (hasRoom(socket)) socket.read(0);
    return socket;
  };
  return true;
}
