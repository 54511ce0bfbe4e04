/** One WebSocket on a session: messages in, replies out as they are ready. */
import type { WebSocket } from 'ws';
import { commandId, type Progress, type StreamReply } from '../protocol/commands.js';
import { discard, largeBytes } from '../protocol/discard.js';
import { exhausted, quote, type EagerError } from '../protocol/errors.js';
import { encodeMessage, fragmentsOf, splitFrame } from '../protocol/frames.js';
import { parseJson } from '../protocol/json-input.js';
import { isRecord } from '../protocol/validate.js';
import type { CommandList } from '../runtime/command-list.js';
import type { Session } from '../runtime/session.js';
import type { Task } from '../runtime/task.js';

/** The socket is not read while this much of what came in is unfinished, or of what goes out is unsent. */
const backlogBytes = 256 * 2 ** 20;
const repliesPerMessage = 1024;
const goingAway = 1001;

export class Stream {
  #replies: StreamReply[] = [];
  #lastList: CommandList | undefined;
  #unfinishedBytes = 0;
  #flushScheduled = false;

  constructor(
    private readonly socket: WebSocket,
    private readonly session: Session,
  ) {
    const letGo = session.hold((reason) => {
      // The commands that closing cancelled are answered first.
      setImmediate(() => {
        socket.resume();
        socket.close(goingAway, reason.reason ?? reason.code);
      });
    });
    socket.on('close', letGo);
    socket.binaryType = 'fragments';
    socket.on('message', (message: Buffer | Buffer[]) => this.#receive(message));
  }

  #receive(frame: Buffer | Buffer[]): void {
    let commands: unknown[] | undefined;
    try {
      const { jsonBytes, uploadBytes } = this.session.limits;
      const { json, payload } = Array.isArray(frame) ? splitFrame(frame) : { json: frame, payload: undefined };
      if (json.length > jsonBytes) {
        throw exhausted(`A message's JSON may be ${jsonBytes} bytes long (--max-json-bytes). Send tensors as bytes.`);
      }
      const message = parseJson(json);
      commands = Array.isArray(message) ? message : [message];
      if (payload && payload.length > uploadBytes) {
        throw exhausted(`A frame's payload may have ${uploadBytes} bytes (--max-upload-bytes), not ${payload.length}.`);
      }
      // Most clients send the JSON and the payload as one fragment, which is then what there is to free.
      const whole = Array.isArray(frame) ? frame.find(({ buffer }) => buffer === payload?.buffer) : undefined;
      this.#submit(commands, payload, json.length + (payload?.length ?? 0), whole ?? payload);
    } catch (thrown) {
      const error = this.session.toPublicError(thrown);
      // A caller that waits on ids must hear of each of them.
      const ids = (commands ?? []).map(idOf).filter((id) => id !== undefined);
      const body = error.toBody();
      for (const id of ids.length > 0 ? ids : [undefined]) this.#send({ id, error: body });
    }
    this.#regulate();
  }

  #submit(
    commands: unknown[],
    payload: Uint8Array | undefined,
    byteLength: number,
    holder: Uint8Array | undefined,
  ): void {
    let unsettled = commands.length;
    let failed = false;
    const onSettled = (task: Task): void => {
      failed ||= task.error !== undefined;
      if (--unsettled === 0) {
        this.#unfinishedBytes -= byteLength;
        // The bytes of a command that was dropped may still be on their way into the pipe.
        if (holder && !failed) discard(holder);
      }
      this.#answer(task);
      if (this.socket.isPaused) this.#flushSoon();
    };
    this.#lastList = this.session.submit(commands, { payload, binary: true, needsIds: true, onSettled, onProgress: this.#tell });
    if (commands.length > 0) this.#unfinishedBytes += byteLength;
  }

  /** It has no `id` of its own, so that no caller takes it for the command's reply. */
  readonly #tell = ({ input }: Task, progress: Progress): void => {
    const id = idOf(input);
    if (id !== undefined) this.#send({ progress: { id, ...progress } });
  };

  #answer(task: Task): void {
    const { input, index, result, error } = task;
    const id = idOf(input);
    task.result = undefined;
    if (id !== undefined) this.#send(error ? { id, error: error.toBody(index) } : { id, result });
    else if (error) this.#send(pushedFailure(input, index, error));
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
    const { socket } = this;
    const replies = this.#replies;
    this.#replies = [];
    if (replies.length === 0 || socket.readyState !== socket.OPEN) return;
    let message;
    try {
      message = encodeMessage(replies);
    } catch (thrown) {
      const error = this.session.toPublicError(thrown).toBody();
      message = encodeMessage(replies.map(({ id }) => ({ id, error })));
    }
    if (typeof message === 'string') return socket.send(message, this.#regulate);
    const fragments = fragmentsOf(message);
    for (const [position, fragment] of fragments.entries()) {
      socket.send(fragment, { fin: position === fragments.length - 1 }, (error) => {
        if (!error) discard(fragment);
        this.#regulate();
      });
    }
  }

  /** Back-pressure: a caller that is ahead of its executor, or behind on its replies, is no longer read. */
  readonly #regulate = (): void => {
    const { socket } = this;
    const behind = this.#lastList?.congested || Math.max(this.#unfinishedBytes, socket.bufferedAmount) > backlogBytes;
    if (behind && socket.readyState === socket.OPEN) socket.pause();
    else if (socket.isPaused) socket.resume();
  };
}

function idOf(command: unknown): StreamReply['id'] {
  return isRecord(command) && command.id != null ? commandId.safeParse(command.id).data : undefined;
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
