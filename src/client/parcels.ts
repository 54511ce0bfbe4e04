import { encodeParts, join, totalLength } from '../protocol/frames.js';

/** A list of commands, encoded, with its own copy of their bytes, since the caller is free to reuse them. */
export interface Parcel {
  readonly json: string;
  readonly payload: Uint8Array | undefined;
}

/** From this size on, a payload's buffer is kept for the next one, and for this long. */
const [spareBytes, spareMilliseconds] = [64 * 1024, 1000];

export function sizeOf({ json, payload }: Parcel): number {
  return json.length + (payload?.length ?? 0);
}

/** An upload is copied to the buffer of the last one if that is free: fresh memory costs more than the copy. */
export class Packer {
  #spare: ArrayBufferLike | undefined;
  #expiry: ReturnType<typeof setTimeout> | undefined;

  pack(commands: readonly unknown[]): Parcel {
    const { json, parts } = encodeParts(commands);
    return { json, payload: parts.length === 0 ? undefined : join(parts, this.#room(totalLength(parts))) };
  }

  /** For a parcel that the server has accepted. */
  recycle({ payload }: Parcel): void {
    if (!payload || payload.length < spareBytes) return;
    this.#spare = payload.buffer;
    clearTimeout(this.#expiry);
    this.#expiry = setTimeout(() => (this.#spare = undefined), spareMilliseconds);
    // A browser's timer is a number.
    this.#expiry.unref?.();
  }

  #room(length: number): Uint8Array {
    const spare = this.#spare;
    if (!spare || length < spareBytes || length > spare.byteLength) return new Uint8Array(length);
    this.#spare = undefined;
    return new Uint8Array(spare, 0, length);
  }
}
