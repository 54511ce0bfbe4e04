/**
 * An open socket keeps its session alive. TCP's keep-alive finds a peer that is gone, but not one that is frozen, or
 * gone from behind a proxy that keeps its own side open.
 */
import type { Socket } from 'node:net';
import type { WebSocket } from 'ws';

/** A caller that is busy for a moment answers no ping either. */
const leastSeconds = 5;
/** Ticks are counted, and not time, so that a pause of the server's own is not taken for the caller's. */
const ticks = 4;

/** Pings a socket that is quiet, and drops it once nothing at all has come for `seconds`, or been taken if it is paused. */
export function dropWhenSilent(socket: WebSocket, raw: Socket, seconds: number): void {
  let [bytesRead, silentTicks] = [raw.bytesRead, 0];
  const milliseconds = 1000 * Math.max(seconds, leastSeconds);
  const isUnread = (): boolean => socket.isPaused && socket.bufferedAmount > 0;
  raw.on('timeout', () => isUnread() && socket.terminate());
  const tick = (): void => {
    // Only Node's own timeout sees a long write make progress. It costs a little on every read, so it is seldom on.
    const timeout = isUnread() ? milliseconds : 0;
    if (timeout !== raw.timeout) raw.setTimeout(timeout);
    // Under back-pressure it is the server that is not listening.
    silentTicks = raw.bytesRead === bytesRead && !socket.isPaused ? silentTicks + 1 : 0;
    bytesRead = raw.bytesRead;
    if (silentTicks > ticks) socket.terminate();
    else if (silentTicks > 0) socket.ping();
  };
  const timer = setInterval(tick, milliseconds / ticks).unref();
  socket.once('close', () => clearInterval(timer));
}
