/** From this size on, a buffer is worth handling by itself: sent apart, and freed by hand. */
export const largeBytes = 64 * 1024;

const { port1: drain } = new MessageChannel();
drain.close();

/**
 * Frees a large buffer now, by transferring it to a closed port. Left to the collector, a few of them bring on a full
 * collection, and until then each new one is fresh memory, whose first touch costs more than copying it.
 * Nothing may use the buffer afterwards, and that includes a write that is still under way.
 */
export function discard({ buffer, byteLength }: ArrayBufferView): void {
  if (byteLength >= largeBytes && byteLength === buffer.byteLength) drain.postMessage(null, [buffer as ArrayBuffer]);
}

let isKeeping = false;

/**
 * Makes glibc reuse freed buffers of up to 32 MiB, and not hand their pages back each time. It raises its thresholds
 * to the largest mapped block that it has seen freed, and that is the one way to set them in a running process.
 */
export function keepFreedBuffers(): void {
  if (!isKeeping) discard(Buffer.allocUnsafeSlow(2 ** 25 - 2 ** 16));
  isKeeping = true;
}
