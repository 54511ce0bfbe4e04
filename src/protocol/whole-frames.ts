/** `ws` joins a frame from the chunks that it came in, unless it gets the payload as one chunk. Here it always does. */
import type { Socket } from 'node:net';
import type { WebSocket } from 'ws';
import { Intake } from './intake.js';

const [masked, maskBytes, longestHeader] = [0x80, 4, 14];
/** In place of a length, these say that it follows, in two bytes or in eight. */
const [twoBytes, eightBytes] = [126, 127];
/** A longer payload gets all of its room only once this much of it has come, and not for being announced. */
const longestClaim = 2 ** 28;
const shortPiece = 64 * 1024;

/**
 * For the socket of a WebSocket that has just opened, whose frames may be up to `limit` bytes long. One that holds bytes
 * which came with the handshake is left as it is. `heard` gets the length of each read.
 */
export function readWholeFrames(socket: Socket, limit = Infinity, heard?: (length: number) => void): void {
  if (socket.readableLength === 0) intakeFor(socket, limit).readFrom(socket, heard);
  else if (heard) socket.prependListener('data', ({ length }: Buffer) => heard(length));
}

function intakeFor(socket: Socket, limit: number): Intake {
  return new Intake(frameParts(socket.push.bind(socket), limit));
}

/** The same for a client's WebSocket that is still connecting. A named stream's first frame may come with the handshake. */
export function withWholeFrames(client: WebSocket): WebSocket {
  return client.once('upgrade', ({ socket }) =>
    client.once('open', () => {
      const intake = intakeFor(socket, Infinity);
      if (socket.readableLength > 0) intake.push(takeUnread(socket));
      intake.readFrom(socket);
    }),
  );
}

/** Reading would otherwise hand the bytes to the socket's listeners too. */
function takeUnread(socket: Socket): Buffer {
  const listeners = socket.listeners('data') as ((chunk: Buffer) => void)[];
  for (const listener of listeners) socket.off('data', listener);
  const unread = socket.read(socket.readableLength) as Buffer;
  for (const listener of listeners) socket.on('data', listener);
  return unread;
}

/** A frame that is longer than `limit` is passed on in short pieces, for `ws` to refuse. */
function* frameParts(pass: (bytes: Buffer) => void, limit: number): Generator<Buffer, never> {
  const header = Buffer.alloc(longestHeader);
  const start = header.subarray(0, 2);
  for (;;) {
    yield start;
    const size = header[1]! & ~masked;
    const end = 2 + (size === eightBytes ? 8 : size === twoBytes ? 2 : 0) + (header[1]! & masked ? maskBytes : 0);
    if (end > 2) yield header.subarray(2, end);

    if (size !== eightBytes) {
      const frame = Buffer.allocUnsafe(end + (size === twoBytes ? header.readUInt16BE(2) : size));
      header.copy(frame, 0, 0, end);
      if (frame.length > end) yield frame.subarray(end);
      pass(frame);
      continue;
    }
    const length = Number(header.readBigUInt64BE(2));
    pass(Buffer.from(header.subarray(0, end)));
    for (let left = length; left > 0;) {
      const piece = yield* filled(length <= limit ? length : Math.min(left, shortPiece));
      left -= piece.length;
      pass(piece);
    }
  }
}

function* filled(length: number): Generator<Buffer, Buffer> {
  const start = Buffer.allocUnsafeSlow(Math.min(length, longestClaim));
  yield start;
  if (start.length === length) return start;
  const whole = Buffer.allocUnsafeSlow(length);
  yield whole.subarray(start.copy(whole));
  return whole;
}
