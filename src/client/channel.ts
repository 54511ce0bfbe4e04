/** A stream that outlives its sockets. Each list reaches the session once, and each reply the caller once, in order. */
import type { StreamReply } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import { headOf, join, splitFrame, totalLength } from '../protocol/frames.js';
import { Backoff, Setback } from './backoff.js';
import { Packer, sizeOf, type Parcel } from './parcels.js';
import { attempt, missedHeartbeats, type Reach } from './rest.js';
import { loadDialer, type Dialer, type Frame, type Socket } from './socket.js';

export interface ChannelOptions extends Reach {
  backlogBytes: number;
}

export interface Receiver {
  onReplies(replies: StreamReply[]): void;
  onLost(error: EagerError): void;
  /** Whether anyone waits for a reply. If not, reconnecting does not keep a Node process alive. */
  isWaiting(): boolean;
}

/** Replies are acknowledged with the next list, or by themselves once the server keeps this much of them. */
const unacknowledgedBytes = 64 * 1024;
/** These close codes refuse what was sent, so sending it again would not help. */
const refusingCodes = new Set([1003, 1007, 1008, 1009]);
const utf8 = new TextDecoder();

export class Channel {
  receiver!: Receiver;
  readonly #packer = new Packer();
  readonly #backoff: Backoff;
  /** The lists that the server may not have, by their `seq`. */
  readonly #unaccepted = new Map<number, Parcel>();
  #unacceptedBytes = 0;
  #seq = 0;
  #lastSeq = 0;
  /** That of the last message that arrived. */
  #serial = 0;
  #bytesSinceAck = 0;

  #socket: Socket | undefined;
  /** Whether the socket has said where the stream stands, so that lists may go. */
  #isResumed = false;
  /** What a task that forwards the socket said, as it gave up. */
  #lastWord: EagerError | undefined;
  #onResumed: (() => void) | undefined;
  #watch: ReturnType<typeof setInterval> | undefined;
  #pause: ReturnType<typeof setTimeout> | undefined;
  /** It doubles when it runs out, because a browser cannot tell a long message from silence. */
  #patience = missedHeartbeats;
  #isClosed = false;

  private constructor(
    private readonly sessionUrl: string,
    private readonly options: ChannelOptions,
    private readonly dial: Dialer,
  ) {
    this.#backoff = new Backoff(options.reconnectMs);
  }

  static async open(sessionUrl: string, options: ChannelOptions): Promise<Channel> {
    const channel = new Channel(sessionUrl, options, await loadDialer());
    return new Promise((resolve, reject) => {
      channel.receiver = { onReplies() {}, onLost: reject, isWaiting: () => true };
      channel.#onResumed = () => resolve(channel);
      channel.#connect();
    });
  }

  pack(commands: readonly unknown[]): Parcel {
    return this.#packer.pack(commands);
  }

  send(parcel: Parcel): void {
    if (this.#isClosed) return;
    this.#unaccepted.set(++this.#seq, parcel);
    this.#unacceptedBytes += sizeOf(parcel);
    if (this.#isResumed) return this.#write(this.#seq, parcel);
    if (this.receiver.isWaiting()) this.#pause?.ref?.();
    const { backlogBytes } = this.options;
    if (this.#unacceptedBytes <= backlogBytes) return;
    const message = `More than ${backlogBytes} bytes of commands (backlogBytes) piled up while eagerd could not be reached.`;
    this.#fail(new EagerError('RESOURCE_EXHAUSTED', message, { reason: 'LIMIT_EXCEEDED' }));
  }

  close(): void {
    this.#isClosed = true;
    this.#hangUp(!this.#isResumed);
    clearTimeout(this.#pause);
    this.#unaccepted.clear();
  }

  #fail(error: EagerError): void {
    if (this.#isClosed) return;
    this.#hangUp(true);
    this.close();
    this.receiver.onLost(error);
  }

  #write(seq: number, { json, payload }: Parcel): void {
    const text = `{"seq":${seq},"ack":${this.#serial},"commands":${json}}`;
    this.#bytesSinceAck = 0;
    this.#socket!.send(payload ? [headOf(text), payload] : text);
  }

  #connect(): void {
    const { token, heartbeatMs } = this.options;
    const query = `stream=client&ack=${this.#serial}&heartbeatMs=${heartbeatMs}`;
    const url = new URL(`${this.sessionUrl.replace(/^http/, 'ws')}/stream?${query}`);
    const socket = (this.#socket = this.dial(url, token, {
      onFrame: (frame) => this.#receive(frame),
      onClose: (code, reason) => this.#closed(code, reason),
    }));
    // Ticks are counted, and not time, so that a caller who blocks the event loop is not taken for a silent server.
    let [heard, silentTicks] = [0, 0];
    this.#watch = setInterval(() => {
      silentTicks = socket.heard === heard ? silentTicks + 1 : 0;
      heard = socket.heard;
      if (silentTicks < this.#patience && (this.#isResumed || this.#backoff.failures === 0 || this.#backoff.left > 0))
        return;
      if (this.#isResumed) this.#patience *= 2;
      void this.#recover('it went silent');
    }, heartbeatMs);
  }

  #hangUp(isBroken: boolean): void {
    this.#socket?.close(isBroken);
    clearInterval(this.#watch);
    this.#socket = this.#lastWord = undefined;
    this.#isResumed = false;
  }

  #closed(code: number, reason: string): void {
    if (!refusingCodes.has(code)) return void this.#recover(reason || `code ${code}`);
    const why = code === 1009 ? 'as too large (--max-upload-bytes)' : `(${reason || `code ${code}`})`;
    this.#fail(new EagerError(code === 1009 ? 'RESOURCE_EXHAUSTED' : 'UNAVAILABLE', `A message was refused ${why}.`));
  }

  async #recover(why: string): Promise<void> {
    const { token, heartbeatMs, reconnectMs } = this.options;
    const wasOpen = this.#isResumed;
    const story = wasOpen ? `The connection to eagerd closed (${why}).` : `No stream opened at ${this.sessionUrl}.`;
    let setback = new Setback(this.#lastWord ?? new EagerError('UNAVAILABLE', story));
    this.#hangUp(true);
    if (!wasOpen) {
      // A browser is not told why an upgrade was refused. A plain request is refused for the same reasons.
      const timeoutMs = Math.max(heartbeatMs, Math.min(missedHeartbeats * heartbeatMs, this.#backoff.left));
      try {
        const outcome = await attempt(this.sessionUrl, token, timeoutMs);
        if (outcome instanceof Setback) setback = outcome;
      } catch (refusal) {
        return this.#fail(refusal as EagerError);
      }
      if (this.#isClosed) return;
    }
    const pause = this.#backoff.next(setback.waitMs);
    if (pause === undefined) return this.#fail(setback.error.within(`Gave up within ${reconnectMs} ms (reconnectMs)`));
    this.#pause = setTimeout(() => this.#connect(), pause);
    if (!this.receiver.isWaiting()) this.#pause.unref?.();
  }

  #receive(frame: Frame): void {
    const replies = decode(frame);
    const { lastSeq, serial, error } = replies.pop()!;
    if (serial === undefined) return void (this.#lastWord = error && EagerError.fromBody(error));
    const hasAdvanced = this.#accepted(lastSeq!);
    if (serial !== this.#serial + Math.sign(replies.length)) return this.#fail(repliesLost());
    if (!this.#isResumed) return this.#resume(hasAdvanced);

    if (replies.length > 0 || hasAdvanced || this.#unaccepted.size === 0) {
      this.#backoff.reset();
      this.#patience = missedHeartbeats;
    }
    this.#serial = serial;
    if (replies.length > 0) this.#bytesSinceAck += typeof frame === 'string' ? frame.length : totalLength(frame);
    if (this.#bytesSinceAck >= (replies.length > 0 ? unacknowledgedBytes : 1)) {
      this.#bytesSinceAck = 0;
      this.#socket!.send(`{"ack":${serial}}`);
    }
    this.receiver.onReplies(replies);
  }

  /** Returns whether that is news. */
  #accepted(lastSeq: number): boolean {
    if (lastSeq <= this.#lastSeq) return false;
    while (this.#lastSeq < lastSeq) {
      const parcel = this.#unaccepted.get(++this.#lastSeq);
      if (!parcel) break;
      this.#unaccepted.delete(this.#lastSeq);
      this.#unacceptedBytes -= sizeOf(parcel);
      this.#packer.recycle(parcel);
    }
    return true;
  }

  /** Opening is no success in itself, or a message that never gets through would be sent for ever. */
  #resume(hasAdvanced: boolean): void {
    if (hasAdvanced) this.#backoff.reset();
    else this.#backoff.stopClock();
    this.#isResumed = true;
    this.#bytesSinceAck = 0;
    for (const [seq, parcel] of this.#unaccepted) this.#write(seq, parcel);
    this.#onResumed?.();
  }
}

function decode(frame: Frame): StreamReply[] {
  if (typeof frame === 'string') return JSON.parse(frame) as StreamReply[];
  const parts = splitFrame(frame);
  const [json, payload] = [join(parts.json), join(parts.payload)];
  const withBytes = (key: string, value: [number, number]) =>
    key === 'bytes' ? payload.subarray(value[0], value[0] + value[1]) : value;
  return JSON.parse(utf8.decode(json), withBytes) as StreamReply[];
}

function repliesLost(): EagerError {
  const message = 'The server could not keep all its replies while the connection was down (--max-replay-bytes).';
  return new EagerError('DATA_LOSS', message, { reason: 'REPLY_LOST' });
}
