/** A session's stream: it batches commands, matches replies, and remembers why a tensor failed. */
import type { Command, CommandType, Result, StreamReply } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import { encodeMessage, splitFrame } from '../protocol/frames.js';
import type { Socket } from './socket.js';

/** A command as the client writes it, with bytes where the server will see a range. */
export type Outgoing<Type extends CommandType = CommandType> = Type extends CommandType
  ? { [Field in keyof Command<Type>]: Field extends 'value' | 'inputs' ? unknown : Command<Type>[Field] }
  : never;

interface Request {
  resolve(result: Result): void;
  reject(error: EagerError): void;
}

/** A long run of commands goes out in parts, so that the server starts on it early. */
const commandsPerMessage = 512;
const failuresRemembered = 10_000;
const utf8 = new TextDecoder();

export class Connection {
  readonly #requests = new Map<number, Request>();
  readonly #failures = new Map<string, EagerError>();
  #batch: Outgoing[] = [];
  #group: unknown;
  #nextId = 1;
  #nameCount = 0;
  #unreported: EagerError | undefined;
  #closed: EagerError | undefined;

  constructor(private readonly socket: Socket) {
    socket.onMessage((message) => this.#receive(message));
    socket.onClose((why) => this.close(new EagerError('UNAVAILABLE', `The connection to eagerd closed (${why}).`)));
  }

  freshName(): string {
    return `t${this.#nameCount++}`;
  }

  /**
   * A list stops at its first failure. Commands of different groups never share one, so that a mistake in one piece
   * of work does not abort another that happened to run in the same tick.
   */
  send(command: Outgoing, group: unknown): void {
    if (this.#closed) throw this.#closed;
    if (group !== this.#group || this.#batch.length >= commandsPerMessage) this.flush();
    this.#group = group;
    this.#add(command);
  }

  request<Type extends CommandType>(command: Outgoing<Type> & { type: Type }, group: unknown): Promise<Result<Type>> {
    return new Promise<Result>((resolve, reject) => {
      const id = this.#nextId++;
      this.send({ ...command, id }, group);
      this.#requests.set(id, { resolve, reject });
    }) as Promise<Result<Type>>;
  }

  release(name: string): void {
    if (this.#closed) return;
    const last = this.#batch.at(-1);
    if (last?.type === 'release') last.names.push(name);
    else this.#add({ type: 'release', names: [name] });
  }

  /** Why the command that was to make this tensor failed, if it did. */
  failureOf(name: string): EagerError | undefined {
    const failure = this.#failures.get(name);
    if (failure) this.#unreported = undefined;
    return failure;
  }

  /** The first failure that no read has brought to light. */
  takeUnreported(): EagerError | undefined {
    const failure = this.#unreported;
    this.#unreported = undefined;
    return failure;
  }

  flush(): void {
    if (this.#batch.length === 0) return;
    const batch = this.#batch;
    this.#batch = [];
    if (!this.#closed) this.socket.send(encodeMessage(batch));
  }

  close(reason: EagerError): void {
    this.#closed ??= reason;
    for (const request of this.#requests.values()) request.reject(this.#closed);
    this.#requests.clear();
    this.socket.close();
  }

  #add(command: Outgoing): void {
    if (this.#batch.push(command) === 1) queueMicrotask(() => this.flush());
  }

  #receive(message: string | Uint8Array[]): void {
    let replies: StreamReply[];
    if (typeof message === 'string') replies = JSON.parse(message) as StreamReply[];
    else {
      const { json, payload } = splitFrame(message);
      const withBytes = (key: string, value: [number, number]) =>
        key === 'bytes' ? payload.subarray(value[0], value[0] + value[1]) : value;
      replies = JSON.parse(utf8.decode(json), withBytes) as StreamReply[];
    }
    for (const reply of replies) {
      const request = this.#requests.get(reply.id as number);
      this.#requests.delete(reply.id as number);
      if (!reply.error) request?.resolve(reply.result!);
      else if (request) request.reject(this.#rootOf(EagerError.fromBody(reply.error)));
      else this.#noteFailure(reply, this.#rootOf(EagerError.fromBody(reply.error)));
    }
  }

  #noteFailure({ type, outputs = [], names = [] }: StreamReply, error: EagerError): void {
    // With no type, a whole message was refused, and there is no telling which requests went with it.
    if (type === undefined) return this.close(error);
    for (const name of names) this.release(name);
    if (type !== 'release') this.#unreported ??= error;
    for (const name of outputs) this.#failures.set(name, error);
    for (const name of this.#failures.keys()) {
      if (this.#failures.size <= failuresRemembered) break;
      this.#failures.delete(name);
    }
  }

  /** A failed command binds no name, so what uses its output hears only that the name is unknown. */
  #rootOf(error: EagerError): EagerError {
    return (error.reason === 'NAME_UNKNOWN' && this.#failures.get(error.subject ?? '')) || error;
  }
}
