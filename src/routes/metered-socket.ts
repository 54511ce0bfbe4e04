/** A WebSocket that takes its tenant's turns, and counts what it holds against the tenant's buffers. */
import type { Socket } from 'node:net';
import Denque from 'denque';
import { WebSocket } from 'ws';
import { largeBytes } from '../protocol/discard.js';
import type { Buffers } from '../runtime/buffers.js';
import type { Share } from './shares.js';

const [tooLarge, tryAgainLater] = [1009, 1013];
/** Each write that waits takes some hundreds of bytes, however short it is. */
const writes = { most: 2 ** 16, bytes: 512 };
/** More than one read of short messages brings. */
const freeBytes = 4 * largeBytes;
/** How long a caller has to read why its socket is being closed. */
const farewellMilliseconds = 1000;

interface Delivery {
  readonly message: unknown[];
  readonly bytes: number;
}

export class MeteredSocket extends WebSocket {
  #buffers!: Buffers;
  /** The ones that must have room for a message to be taken. */
  #room!: Buffers;
  #share: Share | undefined;
  /** `ws` hands over all the messages in what it has read, even once it is paused. */
  readonly #inbox = new Denque<Delivery>();
  #stopWaiting: (() => void) | undefined;
  #isPausedByStream = false;
  #isRefused = false;
  #arriving = 0;
  #waitingWrites = 0;
  readonly #charged = { arriving: 0, unsent: 0 };

  meter(raw: Socket, buffers: Buffers, share: Share, isFromTask = false): void {
    [this.#buffers, this.#share] = [buffers, share];
    this.#room = (isFromTask && buffers.forTasks) || buffers;
    raw.on('drain', () => this.#wrote(0));
  }

  /** Call with the length of each read. A message cannot be refused by itself before its end has come. */
  readonly heard = (length: number): void => {
    if ((this.#arriving += length) < freeBytes || this.#isRefused) return;
    this.#charge('arriving', this.#arriving);
    if (!this.#room.isFull || this.readyState !== this.OPEN) return;
    this.#isRefused = true;
    this.close(tryAgainLater, 'The tenant has no room for the message now (--max-buffered-bytes).');
    this.#charge('arriving', 0);
    setTimeout(() => this.terminate(), farewellMilliseconds);
  };

  override emit(event: string | symbol, ...values: unknown[]): boolean {
    const share = this.#share;
    if (share && event === 'message') this.#receive(share, values);
    else if (share && event === 'close') this.#end(share);
    return (share && event === 'message') || super.emit(event, ...values);
  }

  override send(...parameters: [data: never, ...rest: never[]]): void {
    super.send(...(parameters as [never]));
    this.#wrote(1);
  }

  /** Under TLS every write waits for a moment, and no `drain` says that a short one has gone. */
  override pong(data?: unknown, mask?: boolean): void {
    super.pong(data, mask, () => this.#wrote(0));
    this.#wrote(1);
  }

  /** `ws` gives no reason for a message that is too long. */
  override close(code?: number, reason?: string | Buffer): void {
    super.close(
      code,
      reason ?? (code === tooLarge ? 'The message passes --max-json-bytes plus --max-upload-bytes.' : reason),
    );
    this.#regulate();
  }

  override pause(): void {
    this.#isPausedByStream = true;
    this.#wrote(0);
    super.pause();
  }

  override resume(): void {
    this.#isPausedByStream = false;
    this.#wrote(0);
    this.#regulate();
  }

  #receive(share: Share, message: unknown[]): void {
    const bytes = this.#charged.arriving;
    this.#arriving = this.#charged.arriving = 0;
    const start = this.#inbox.length > 0 || this.#room.isFull ? undefined : share.all.begin(share);
    if (start !== undefined) {
      this.#deliver({ message, bytes });
      return share.all.end(share, start);
    }
    if (this.#inbox.push({ message, bytes }) > 1) return;
    super.pause();
    this.#awaitTurn();
  }

  readonly #awaitTurn = (): void => {
    if (this.#inbox.length === 0) return;
    if (this.#room.isFull) this.#stopWaiting = this.#room.whenRoom(this.#awaitTurn);
    else this.#share!.all.defer(this.#share!, this.#takeTurn);
  };

  readonly #takeTurn = (): void => {
    if (this.#inbox.length > 0 && !this.#room.isFull) this.#deliver(this.#inbox.shift()!);
    this.#awaitTurn();
    this.#regulate();
  };

  #deliver({ message, bytes }: Delivery): void {
    if (bytes > 0) this.#buffers.add(-bytes);
    super.emit('message', ...message);
  }

  /** What came whole still goes to the session. */
  #end(share: Share): void {
    this.#stopWaiting?.();
    const start = performance.now();
    while (this.#inbox.length > 0) this.#deliver(this.#inbox.shift()!);
    share.all.end(share, start);
    this.#charge('arriving', 0);
    this.#charge('unsent', 0);
  }

  #wrote(count: number): void {
    const unsent = this.bufferedAmount;
    if (!this.#share || (unsent === 0 && this.#waitingWrites === 0)) return;
    this.#waitingWrites = unsent === 0 ? 0 : this.#waitingWrites + count;
    // A socket says that it has drained only if it held a good deal.
    this.#charge('unsent', unsent < largeBytes ? 0 : unsent + this.#waitingWrites * writes.bytes);
    this.#regulate();
  }

  #charge(kind: 'arriving' | 'unsent', bytes: number): void {
    const charge = this.readyState === this.CLOSED ? 0 : bytes;
    this.#buffers.add(charge - this.#charged[kind]);
    this.#charged[kind] = charge;
  }

  #regulate(): void {
    const isBehind = this.#isPausedByStream || this.#inbox.length > 0 || this.#waitingWrites > writes.most;
    if (this.#isRefused || (isBehind && this.readyState === this.OPEN)) super.pause();
    else if (this.isPaused) super.resume();
  }
}
