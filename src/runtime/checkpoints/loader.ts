/** Moves stored tensors to devices, with only a few pieces in the server at a time. */
import { discard } from '../../protocol/discard.js';
import { widthOf, type Dtype, type FixedDtype } from '../../protocol/dtypes.js';
import { labelled, quote } from '../../protocol/errors.js';
import { checkByteLength, elementCount, viewAs, type HostTensor } from '../../protocol/tensor.js';
import { pieceBytes, type StoredTensor } from '../../storage/checkpoints/checkpoint.js';
import { unrestorable } from '../../storage/checkpoints/pieces.js';
import type { StoredFile } from '../../storage/location.js';
import type { Context } from '../commands/context.js';
import type { Device } from '../devices/device.js';
import { EagerEmitter } from '../emitter.js';
import type { Extent } from '../engine/wire.js';
import { Handle } from '../handle.js';
import { CustomDevice } from '../placement/custom-device.js';
import type { Target } from '../placement/placement.js';
import { Step } from '../task.js';
import { Meter } from './meter.js';

/** Enough to keep a device busy while the next piece is read. */
const windowBytes = 2 * pieceBytes;

export function dtypeOf({ name, dtype, storedDtype }: StoredTensor): Dtype {
  if (dtype) return dtype;
  throw unrestorable(storedDtype).within(`The tensor ${quote(name)}`);
}

/** What it will take once it is restored. For strings that is an estimate. */
function sizeOf(stored: StoredTensor): number {
  const dtype = dtypeOf(stored);
  return dtype === 'string' ? stored.storedBytes : elementCount(stored.shape) * widthOf(dtype);
}

export class Loader {
  readonly #meter: Meter;
  /** The files that engines read themselves. */
  readonly #lent = new Set<StoredFile>();
  #inFlight = 0;
  #wake: (() => void) | undefined;

  /** Refuses tensors that would pass a limit, before any is read. */
  constructor(
    private readonly context: Context,
    tensors: readonly StoredTensor[],
  ) {
    const { limits, quota } = context.session;
    for (const stored of tensors) {
      const size = sizeOf(stored);
      labelled(quote(stored.name), () => checkByteLength(stored.dtype!, stored.shape, size, limits.tensorBytes));
    }
    this.#meter = new Meter(context, tensors.map(sizeOf));
    quota.check(this.#meter.totalBytes);
  }

  /** The tensor is whole only after `finish`. */
  async toDevice(stored: StoredTensor, target: Target): Promise<Handle> {
    if (!(target instanceof CustomDevice) && target.canFill && stored.dtype !== 'string') {
      if (stored.inPlace) return this.#fill(stored, target, this.#extentsOf(stored));
      if (sizeOf(stored) > pieceBytes) return this.#fill(stored, target, stored.pieces());
    }
    const value = await this.toServer(stored);
    const emitter = new EagerEmitter(this.context, { target, tapes: [] });
    const handle = await emitter.attempt(() => emitter.resident(value));
    const arrived = this.#send(sizeOf(stored));
    handle.whenSettled(() => arrived(handle.failure || Array.isArray(value.data) ? undefined : value.data));
    await this.#untilRoom();
    return handle;
  }

  async toServer(stored: StoredTensor): Promise<HostTensor> {
    const { shape } = stored;
    const dtype = dtypeOf(stored);
    const size = sizeOf(stored);
    if (dtype === 'string') {
      const data = await this.context.waitFor(stored.strings());
      this.#meter.advance(size, 1);
      return { dtype, shape, data };
    }
    let whole: Uint8Array | undefined;
    await this.#eachPiece(stored.pieces(), (piece, offset) => {
      whole ??= piece.length === size ? piece : new Uint8Array(size);
      if (piece.length === size) return;
      whole.set(piece, offset);
      discard(piece);
    });
    return { dtype, shape, data: viewAs(dtype, whole ?? new Uint8Array()) };
  }

  /** Waits for the devices. The checkpoint must still be open. */
  async finish(): Promise<void> {
    await this.context.catchUp();
    // Any read fails once a file has been written over.
    for (const file of this.#lent) await this.context.waitFor(file.read(0, 1));
  }

  async *#extentsOf({ inPlace, storedBytes }: StoredTensor): AsyncGenerator<Extent> {
    const { file, offset } = await inPlace!();
    this.#lent.add(file);
    for (let done = 0; done < storedBytes; done += pieceBytes) {
      yield { path: file.processPath!, position: offset + done, length: Math.min(pieceBytes, storedBytes - done) };
    }
  }

  async #fill(stored: StoredTensor, device: Device, pieces: AsyncIterable<Uint8Array | Extent>): Promise<Handle> {
    const { context } = this;
    const handle = context.hold(new Handle(stored.dtype as FixedDtype, device));
    new Step(context.task, device, { kind: 'reserve', shape: stored.shape }, [], [handle]);
    await this.#eachPiece(pieces, (source, offset) => {
      const bytes = source instanceof Uint8Array ? source : undefined;
      // An extent takes none of the server's memory. It counts at all so that progress is not told far too soon.
      const arrived = this.#send(bytes?.length ?? source.length / 8);
      new Step(context.task, device, { kind: 'fill', offset, source }, [handle], [], {
        explain: (error) => error.within(`Restoring ${quote(stored.name)}`),
        succeeded: () => arrived(bytes),
      });
    });
    return handle;
  }

  async #eachPiece<Piece extends { length: number }>(
    source: AsyncIterable<Piece>,
    take: (piece: Piece, offset: number) => void,
  ): Promise<void> {
    const pieces = source[Symbol.asyncIterator]();
    try {
      for (let offset = 0; ;) {
        const next = await this.context.waitFor(pieces.next());
        if (next.done) return this.#meter.advance(0, 1);
        const { length } = next.value;
        take(next.value, offset);
        offset += length;
        this.#meter.advance(length, 0);
        await this.#untilRoom();
      }
    } finally {
      pieces.return?.().catch(() => {});
    }
  }

  /** Gives what to call when the device has them, with the buffer if it is then free. */
  #send(byteLength: number): (buffer: ArrayBufferView | undefined) => void {
    this.#inFlight += byteLength;
    return (buffer) => {
      if (buffer) discard(buffer);
      this.#inFlight -= byteLength;
      this.#wake?.();
    };
  }

  #untilRoom(): Promise<void> {
    return this.context.until(
      () => this.#inFlight < windowBytes,
      (wake) => (this.#wake = wake),
    );
  }
}
