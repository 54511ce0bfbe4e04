/** What a named stream remembers between its sockets: which commands it has accepted, and what it has answered. */
import { commandId, seq as seqSchema, type StreamReply } from '../protocol/commands.js';
import { largeBytes } from '../protocol/discard.js';
import { EagerError, invalid } from '../protocol/errors.js';
import { unacknowledged } from '../protocol/limits.js';
import { isRecord } from '../protocol/validate.js';
import { ReplayBuffer, type ReplayBudget } from './replay-buffer.js';
import { StreamMessage } from './stream-message.js';

/** The part of a message that is to run. */
export interface Admitted {
  commands: unknown[];
  /** For each command, its `seq` and its place in the message. An envelope's commands need neither. */
  places?: { seq: number | undefined; index: number }[];
  /** Errors for the commands that had run already, and whose replies are gone. */
  lost?: StreamReply[];
}

const replyLost = new EagerError(
  'DATA_LOSS',
  'The command was carried out once, but its reply was no longer kept when the stream was resumed (--max-replay-bytes).',
  { reason: 'REPLY_LOST' },
).toBody();

/** Only the last `seq` is remembered, so there is no telling a command that ran from one that a caller numbered too low. */
function skipped(seq: number, lastSeq: number): StreamReply['error'] {
  const message = `The command was skipped, since its seq, ${seq}, is not above the stream's last, ${lastSeq}. If it was sent before, it was carried out then, and its reply is no longer kept (--max-replay-bytes). If it is new, give it a higher seq.`;
  return { ...replyLost, message };
}

export function idOf(command: unknown): StreamReply['id'] {
  return isRecord(command) && command.id != null ? commandId.safeParse(command.id).data : undefined;
}

/** A `seq` that is malformed counts as none here, and its command is refused with the rest of its list. */
function seqOf(command: unknown): number | undefined {
  return isRecord(command) && command.seq != null ? seqSchema.safeParse(command.seq).data : undefined;
}

const keyOf = (seq: number, id: StreamReply['id']): string => `${seq} ${typeof id} ${id}`;

export class Resumption {
  #lastSeq = -1;
  readonly #buffer: ReplayBuffer;
  /** The commands with an id that are running, or whose replies are kept. */
  readonly #answerable = new Set<string>();
  /** Those whose replies are to go in the next message. */
  #answered: string[] = [];
  #isClosed = false;

  constructor(
    /** Whether its messages have serials, which its caller acknowledges. */
    readonly isNumbered: boolean,
    budget: ReplayBudget,
  ) {
    this.#buffer = new ReplayBuffer(budget);
  }

  /** How far both directions have come. */
  get position(): StreamReply {
    return { lastSeq: this.#lastSeq, serial: this.#buffer.lastSerial };
  }

  /** All that a new socket is sent first. */
  get greeting(): StreamMessage[] {
    const { droppedMessages, droppedReplies, messages } = this.#buffer;
    const lastSeq = this.#lastSeq;
    if (!this.isNumbered) return [new StreamMessage([{ lastSeq, dropped: droppedReplies || undefined }]), ...messages];
    return [new StreamMessage([{ lastSeq, serial: droppedMessages }]), ...messages, new StreamMessage([this.position])];
  }

  acknowledge(serial: number): void {
    const { lastSerial } = this.#buffer;
    if (!this.isNumbered) throw invalid('"ack" is for a stream whose first socket was opened with ?stream=NAME&ack=0.');
    if (serial > lastSerial) throw invalid(`"ack" is ${serial}, but the stream's last serial is ${lastSerial}.`);
    this.#buffer.dropThrough(serial);
  }

  /** A command with no `seq` shares that of the one before it, or else the list's first. */
  admit(commands: unknown[], listSeq: number | undefined): Admitted {
    const before = this.#lastSeq;
    if (listSeq !== undefined && listSeq > before) this.#lastSeq = listSeq;
    if (listSeq !== undefined && this.isNumbered) return { commands: listSeq > before ? commands : [] };

    const admitted: Required<Admitted> = { commands: [], places: [], lost: [] };
    let seq = listSeq ?? seqOf(commands.find((command) => seqOf(command) !== undefined));
    let isNew = seq === undefined || seq > before;
    for (const [index, command] of commands.entries()) {
      const own = listSeq === undefined ? seqOf(command) : undefined;
      if (own !== undefined) [seq, isNew] = [own, own > this.#lastSeq];
      if (own !== undefined && isNew) this.#lastSeq = own;
      if (isNew) {
        admitted.commands.push(command);
        admitted.places.push({ seq, index });
      }
      const id = idOf(command);
      // A caller that acknowledges is sent every reply, or learns from the serials that some are gone.
      if (id === undefined || seq === undefined || this.isNumbered) continue;
      if (isNew) this.#answerable.add(keyOf(seq, id));
      else if (!this.#answerable.has(keyOf(seq, id))) admitted.lost.push({ id, error: skipped(seq, this.#lastSeq) });
    }
    return admitted;
  }

  /** Says that a command's reply will be in the next message. */
  answering(seq: number | undefined, id: StreamReply['id']): void {
    if (seq !== undefined && !this.isNumbered) this.#answered.push(keyOf(seq, id));
  }

  /** Adds to `replies` what a numbered message ends with. */
  number(replies: StreamReply[]): void {
    if (this.isNumbered) replies.push({ lastSeq: this.#lastSeq, serial: this.#buffer.lastSerial + 1 });
  }

  keep(message: StreamMessage, replies: readonly StreamReply[]): void {
    if (this.#isClosed) return;
    const buffer = this.#buffer;
    const keys = this.#answered;
    if (keys.length > 0) this.#answered = [];
    buffer.add({
      message,
      brief: message.byteLength >= largeBytes ? briefOf(replies) : undefined,
      replyCount: replies.length,
      onDropped: keys.length > 0 ? () => keys.forEach((key) => this.#answerable.delete(key)) : undefined,
    });
    if (this.isNumbered) return;
    while (buffer.replyCount > unacknowledged.replies) buffer.dropOldest();
    while (buffer.bytes > unacknowledged.bytes) buffer.shrink();
  }

  close(): void {
    this.#isClosed = true;
    this.#buffer.dropThrough(Infinity);
  }
}

function briefOf(replies: readonly StreamReply[]): StreamMessage | undefined {
  const brief = replies.map((reply) => (isBrief(reply.result) ? reply : { id: reply.id, error: replyLost }));
  return brief.some((reply, at) => reply !== replies[at]) ? new StreamMessage(brief) : undefined;
}

/** Handles, signatures and a few values are. */
function isBrief(value: unknown): boolean {
  if (typeof value === 'string' || value instanceof Uint8Array) return value.length <= 1024;
  if (Array.isArray(value)) return value.length <= 128 && value.every(isBrief);
  return typeof value !== 'object' || value === null || Object.values(value).every(isBrief);
}
