/** How a tensor's stored bytes become the pieces that `StoredTensor` promises. */
import { discard } from '../../protocol/discard.js';
import { dtypes, type Dtype } from '../../protocol/dtypes.js';
import { corrupt, EagerError, quote, within } from '../../protocol/errors.js';
import { bytesOf, viewAs } from '../../protocol/tensor.js';
import type { StoredFile } from '../location.js';
import { pieceBytes } from './checkpoint.js';

/** How many reads are under way while a piece is being used. */
const readAhead = 2;

/** Every piece but the last has `pieceBytes`, so none splits an element. No read outlasts the iteration. */
export async function* readPieces(file: StoredFile, offset: number, length: number): AsyncGenerator<Buffer> {
  const end = offset + length;
  const reads: Promise<Buffer>[] = [];
  try {
    for (let next = offset; next < end || reads.length > 0;) {
      for (; next < end && reads.length <= readAhead; next += pieceBytes) {
        const read = file.read(next, Math.min(pieceBytes, end - next));
        // A failure is thrown in its turn, and until then must not count as unhandled.
        read.catch(() => {});
        reads.push(read);
      }
      yield await reads.shift()!;
    }
  } finally {
    await Promise.allSettled(reads);
  }
}

/** What a stored dtype is restored as, if it can be. */
export function restoredDtype(storedDtype: string): Dtype | undefined {
  return storedDtype === 'bfloat16' ? 'float32' : dtypes.find((dtype) => dtype === storedDtype);
}

export function unrestorable(storedDtype: string): EagerError {
  return new EagerError('UNIMPLEMENTED', `Its dtype ${quote(storedDtype)} has no equal here, so it can't be restored.`);
}

/** Turns whole little-endian elements of `storedDtype` into those of its `restoredDtype`. It takes `piece` over. */
export function restoredPiece(piece: Uint8Array, storedDtype: string): Uint8Array {
  if (storedDtype === 'bool') checkBools(piece);
  if (storedDtype !== 'bfloat16') return piece;
  const widened = widenBfloat16(piece);
  discard(piece);
  return widened;
}

/** A bfloat16 is the upper half of a float32. Moved as integers, a NaN keeps its bits. */
function widenBfloat16(bytes: Uint8Array): Uint8Array {
  const halves = viewAs('uint16', bytes) as Uint16Array;
  const words = new Uint32Array(halves.length);
  for (let index = 0; index < halves.length; index++) words[index] = halves[index]! << 16;
  return bytesOf(words);
}

function checkBools(bytes: Uint8Array): void {
  for (let index = 0; index < bytes.length; index++) {
    if (bytes[index]! > 1) throw corrupt(`A bool is the byte 0 or 1, but one is ${bytes[index]}.`);
  }
}

/** How a message names a tensor. */
export function tensorIn(uri: string, name: string): string {
  return `Tensor ${quote(name)} in ${quote(uri)}`;
}

/** Says where any error of `pieces` arose. */
export async function* labelledPieces<Piece>(context: string, pieces: AsyncIterable<Piece>): AsyncGenerator<Piece> {
  try {
    yield* pieces;
  } catch (error) {
    throw within(context, error);
  }
}
