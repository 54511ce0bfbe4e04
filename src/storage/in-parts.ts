import { discard } from '../protocol/discard.js';

/** Regroups `size` bytes into parts of `partBytes` and a last one that may be smaller, and frees the pieces. */
export async function* inParts(
  pieces: AsyncIterable<Uint8Array>,
  size: number,
  partBytes: number,
): AsyncGenerator<Buffer> {
  let part: Buffer | undefined;
  let position = 0;
  for await (const piece of pieces) {
    for (let taken = 0; taken < piece.length;) {
      part ??= Buffer.allocUnsafeSlow(Math.min(partBytes, size - position));
      const filled = position % partBytes;
      const slice = piece.subarray(taken, taken + part.length - filled);
      part.set(slice, filled);
      taken += slice.length;
      position += slice.length;
      if (filled + slice.length < part.length) continue;
      yield part;
      part = undefined;
    }
    discard(piece);
  }
}
