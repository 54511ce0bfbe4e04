/** A session's stream: messages in, replies out as they are ready. One with a name goes on from socket to socket. */
import type { WebSocket } from 'ws';
import type { Progress, StreamReply } from '../protocol/commands.js';
import { discard, largeBytes } from '../protocol/discard.js';
import { exhausted, invalid, quote, type EagerError } from '../protocol/errors.js';
import { join, splitFrame, totalLength } from '../protocol/frames.js';
import { parseJson } from '../protocol/json-input.js';
import { heartbeatMilliseconds } from '../protocol/limits.js';
import { envelope } from '../protocol/streams.js';
import { isRecord, validate } from '../protocol/validate.js';
import type { CommandList } from '../runtime/command-list.js';
import { refuseNewWork } from '../runtime/draining.js';
import type { Session } from '../runtime/session.js';
import type { Task } from '../runtime/task.js';
import { idOf, type Admitted, type Resumption } from './resumption.js';
import { StreamMessage } from './stream-message.js';

/** The socket is not read while this much of what came in is unfinished, or of what goes out is unsent. */
const backlogBytes = 256 * 2 ** 20;
const repliesPerMessage = 1024;
/** How long a greeting waits for a caller that answers no ping. */
const greetingMilliseconds = 500;
const [goingAway, replaced] = [1001, 4000];

export class Stream {
  #socket: WebSocket | undefined;
  /** Until it is, replies are only kept, and the greeting brings them. */
  #isGreeted = false;
  #replies: StreamReply[] = [];
  /** Only while it is unfinished. It holds its whole message, which no limit counts after that. */
  #lastList: CommandList | undefined;
  #unfinishedBytes = 0;
  /** What has come in since the caller was last told how far the stream is, and so what it keeps to send again. */
  #untoldBytes = 0;
  #flushScheduled = false;

  constructor(
    private readonly session: Session,
    readonly resumption?: Resumption,
  ) {}

  attach(socket: WebSocket, heartbeatMs: number = heartbeatMilliseconds.usual): void {
    const { resumption } = this;
    const old = this.#socket;
    old?.resume();
    // It may be half open, and would hold on to what it has not sent.
    if (old?.bufferedAmount) old.terminate();
    else old?.close(replaced, 'STREAM_REPLACED');
    this.#socket = socket;
    this.#isGreeted = false;

    const letGo = this.session.hold((reason) => {
      // The commands that closing cancelled are answered first.
      setImmediate(() => {
        socket.resume();
        socket.close(goingAway, reason.reason ?? reason.code);
      });
    });
    const heartbeat = resumption?.isNumbered ? setInterval(() => this.#tellPosition(), heartbeatMs).unref() : undefined;
    socket.on('close', () => {
      letGo();
      clearInterval(heartbeat);
      if (this.#socket === socket) this.#socket = undefined;
    });
    socket.binaryType = 'fragments';
    // The `lastSeq` that a new socket was told must stay true, so nothing more is taken from the old one.
    socket.on('message', (message: Buffer | Buffer[]) => {
      this.#greet(socket);
      if (this.#socket === socket) this.#receive(message);
    });
    if (!resumption || resumption.isNumbered) return this.#greet(socket);
    // A message that comes with the handshake is missed by `await once(socket, 'open'); socket.on('message', …)`.
    socket.once('pong', () => this.#greet(socket)).ping();
    setTimeout(() => this.#greet(socket), greetingMilliseconds).unref();
  }

  #greet(socket: WebSocket): void {
    if (this.#isGreeted || this.#socket !== socket) return;
    this.#isGreeted = true;
    for (const message of this.resumption?.greeting ?? []) this.#write(message);
    this.#regulate();
  }

  #receive(frame: Buffer | Buffer[]): void {
    let admitted: Admitted | undefined;
    try {
      const { jsonBytes, uploadBytes } = this.session.limits;
      const parts = Array.isArray(frame) ? splitFrame(frame) : { json: [frame], payload: undefined };
      const [jsonLength, payloadLength] = [totalLength(parts.json), totalLength(parts.payload ?? [])];
      if (jsonLength > jsonBytes) {
        throw exhausted(`A message's JSON may be ${jsonBytes} bytes long (--max-json-bytes). Send tensors as bytes.`);
      }
      const byteLength = jsonLength + payloadLength;
      admitted = this.#admit(parseJson(join(parts.json)));
      this.#untoldBytes += byteLength;
      if (payloadLength > uploadBytes) {
        throw exhausted(`A frame's payload may have ${uploadBytes} bytes (--max-upload-bytes), not ${payloadLength}.`);
      }
      const payload = parts.payload && join(parts.payload);
      // Most clients send the JSON and the payload as one fragment, which is then what there is to free.
      const whole = Array.isArray(frame) ? frame.find(({ buffer }) => buffer === payload?.buffer) : undefined;
      if (admitted.commands.length > 0) this.#submit(admitted, payload, byteLength, whole ?? payload);
    } catch (thrown) {
      this.#refuse(admitted, this.session.toPublicError(thrown));
    }
    if (this.#untoldBytes >= largeBytes) this.#tellPosition();
    this.#regulate();
  }

  #admit(message: unknown): Admitted {
    const { resumption } = this;
    const isEnvelope = isRecord(message) && !('type' in message) && ('commands' in message || 'ack' in message);
    const { seq, ack, commands } = isEnvelope
      ? validate(envelope, message, 'The message')
      : { commands: Array.isArray(message) ? message : [message] };
    try {
      if (!resumption && (seq ?? ack) != null)
        throw invalid('"seq" and "ack" need a stream with a name: ?stream=NAME.');
      if (ack != null) resumption!.acknowledge(ack);
    } catch (error) {
      this.#refuse({ commands: commands ?? [] }, error as EagerError);
      return { commands: [] };
    }
    if (!resumption) return { commands: commands ?? [] };
    const admitted = resumption.admit(commands ?? [], seq ?? undefined);
    if (admitted.lost?.length) this.#write(new StreamMessage(admitted.lost));
    return admitted;
  }

  /**
   * A caller that waits on ids must hear of each of them. After a refusal that is no fault of its own, the caller of a
   * named stream hears of every command, so that it can go on to collect its earlier work.
   */
  #refuse({ commands, places }: Admitted = { commands: [] }, error: EagerError): void {
    const { resumption } = this;
    const body = error.toBody();
    const ids = commands.map(idOf);
    const tellsEach = resumption !== undefined && error.retryable && commands.length > 0;
    if (!tellsEach && ids.every((id) => id === undefined)) return this.#send({ error: body, seq: places?.[0]?.seq });
    for (const [at, id] of ids.entries()) {
      const { seq, index = at } = places?.[at] ?? {};
      if (id !== undefined) {
        resumption?.answering(seq, id);
        this.#send({ id, error: body });
      } else if (tellsEach) this.#send({ ...pushedFailure(commands[at], index, error), seq });
    }
  }

  #submit(
    { commands, places }: Admitted,
    payload: Uint8Array | undefined,
    byteLength: number,
    holder: Uint8Array | undefined,
  ): void {
    if (this.session.tenant.isDraining) refuseNewWork(this.session, commands);
    let unsettled = commands.length;
    let failed = false;
    const onSettled = (task: Task): void => {
      failed ||= task.error !== undefined;
      if (--unsettled === 0) {
        this.#unfinishedBytes -= byteLength;
        if (this.#lastList?.tasks[task.index] === task) this.#lastList = undefined;
        // The bytes of a command that was dropped may still be on their way into the pipe.
        if (holder && !failed) discard(holder);
      }
      this.#answer(task, places?.[task.index]);
      if (this.#socket?.isPaused) this.#flushSoon();
    };
    const list = this.session.submit(commands, {
      payload,
      binary: true,
      needsIds: true,
      onSettled,
      onProgress: this.#tell,
      receivedBytes: byteLength,
      unsentBytes: this.#unsentBytes,
    });
    this.#lastList = unsettled > 0 ? list : undefined;
    this.#unfinishedBytes += byteLength;
  }

  readonly #unsentBytes = (): number => this.#socket?.bufferedAmount ?? 0;

  /** It has no `id` of its own, so that no caller takes it for the command's reply. */
  readonly #tell = ({ input }: Task, progress: Progress): void => {
    const id = idOf(input);
    if (id !== undefined && this.#socket) this.#send({ progress: { id, ...progress } });
  };

  #answer(task: Task, place: NonNullable<Admitted['places']>[number] | undefined): void {
    const { input, result, error } = task;
    const index = place?.index ?? task.index;
    const id = idOf(input);
    task.result = undefined;
    if (id !== undefined) this.resumption?.answering(place?.seq, id);
    if (id !== undefined) this.#send(error ? { id, error: error.toBody(index) } : { id, result });
    else if (error) this.#send({ ...pushedFailure(input, index, error), seq: place?.seq });
    // Values are bounded for each list, but not for the many lists that one message could answer.
    if (task.replyBytes >= largeBytes) this.#flush();
  }

  #send(reply: StreamReply): void {
    if (this.#replies.push(reply) >= repliesPerMessage) this.#flush();
    else this.#flushSoon();
  }

  #flushSoon(): void {
    if (this.#flushScheduled) return;
    this.#flushScheduled = true;
    queueMicrotask(() => {
      this.#flushScheduled = false;
      this.#flush();
      this.#regulate();
    });
  }

  #flush(): void {
    const { resumption } = this;
    let replies = this.#replies;
    if (replies.length === 0) return;
    this.#replies = [];
    if (!resumption && !this.#socket) return;
    resumption?.number(replies);
    let message;
    try {
      message = new StreamMessage(replies);
    } catch (thrown) {
      const error = this.session.toPublicError(thrown).toBody();
      message = new StreamMessage((replies = replies.map((reply) => (reply.result ? { id: reply.id, error } : reply))));
    }
    this.#untoldBytes = 0;
    this.#write(message);
    resumption?.keep(message, replies);
  }

  /** It is both a heartbeat and an acknowledgement. Behind unsent replies it would only pile up. */
  #tellPosition(): void {
    if (!this.resumption?.isNumbered || this.#socket?.bufferedAmount !== 0) return;
    this.#untoldBytes = 0;
    this.#write(new StreamMessage([this.resumption.position]));
  }

  #write(message: StreamMessage): void {
    const socket = this.#socket;
    if (socket && this.#isGreeted && socket.readyState === socket.OPEN) message.writeTo(socket, this.#regulate);
  }

  /** Back-pressure: a caller that is ahead of its executor, or behind on its replies, is no longer read. */
  readonly #regulate = (): void => {
    const socket = this.#socket;
    if (!socket) return;
    const behind = this.#lastList?.congested || Math.max(this.#unfinishedBytes, socket.bufferedAmount) > backlogBytes;
    if (behind && socket.readyState === socket.OPEN) socket.pause();
    else if (socket.isPaused) socket.resume();
  };
}

/** With no id to go by, a failure says which command it was. */
function pushedFailure(command: unknown, index: number, error: EagerError): StreamReply {
  if (!isRecord(command) || typeof command.type !== 'string') return { error: error.toBody(index) };
  const type = command.type.slice(0, 64);
  const given =
    command.outputs ?? (type === 'release' ? command.names : type !== 'read' && type !== 'describe' && command.name);
  const names = [given].flat().filter((name) => typeof name === 'string');
  const context = `The ${quote(type)} command${names.length > 0 ? ` for ${names.slice(0, 8).map(quote).join(', ')}` : ''}`;
  return {
    error: error.within(`${context} failed`).toBody(index),
    type,
    [type === 'release' ? 'names' : 'outputs']: names,
    ...(Array.isArray(command.release) && { names: command.release.filter((name) => typeof name === 'string') }),
  };
}
