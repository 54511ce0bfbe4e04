/** One stream to a session on another task: commands out in batches, and each reply to whoever asked. */
import type { IncomingMessage } from 'node:http';
import { json } from 'node:stream/consumers';
import type { WebSocket } from 'ws';
import type { Result, StreamReply } from '../../protocol/commands.js';
import { EagerError, type ErrorBody } from '../../protocol/errors.js';
import { encodeMessage, fragmentsOf, join, splitFrame } from '../../protocol/frames.js';
import { blame, unavailable, type Peer } from './peer.js';

export interface Answer {
  readonly result?: Result | undefined;
  /** What the result's `bytes` point into. */
  readonly payload?: Uint8Array | undefined;
  readonly error?: EagerError | undefined;
}

export class Link {
  failure: EagerError | undefined;
  /** Called when the last command that was asked has been answered. */
  onIdle: (() => void) | undefined;

  readonly #socket: WebSocket;
  readonly #askers = new Map<number, (answer: Answer) => void>();
  #batch: object[] = [];
  /** Messages that wait for the socket to open. */
  #early: (string | Uint8Array[])[] | undefined = [];
  #nextId = 0;
  #flushScheduled = false;

  constructor(
    private readonly peer: Peer,
    sessionId: string,
    /** Called once, before the unanswered commands fail. */
    private readonly onBroken: (error: EagerError) => void,
  ) {
    const socket = (this.#socket = peer.openSocket(`/v1/sessions/${sessionId}/stream`));
    socket.binaryType = 'fragments';
    socket.on('open', () => {
      const early = this.#early!;
      this.#early = undefined;
      for (const message of early) this.#write(message);
    });
    socket.on('message', (frame: Buffer | Buffer[]) => this.#receive(frame));
    socket.on('unexpected-response', (_, response) => void this.#refused(response));
    socket.on('error', (error) => this.#broke(error));
    socket.on('close', () => this.#broke(new Error('the connection was closed')));
  }

  get unanswered(): number {
    return this.#askers.size;
  }

  get batched(): number {
    return this.#batch.length;
  }

  /** Takes the command over. `onAnswer` is called exactly once. */
  ask(command: Record<string, unknown>, onAnswer: (answer: Answer) => void): void {
    const { failure } = this;
    if (failure) return queueMicrotask(() => onAnswer({ error: failure }));
    command.id = this.#nextId;
    this.#askers.set(this.#nextId++, onAnswer);
    this.#batch.push(command);
    if (this.#flushScheduled) return;
    this.#flushScheduled = true;
    setImmediate(() => {
      this.#flushScheduled = false;
      this.flush();
    });
  }

  /** Sends commands that need no reply as a list of their own, so that no other's failure stops them. */
  tell(...commands: object[]): void {
    this.flush();
    this.#batch = commands;
    this.flush();
  }

  flush(): void {
    const batch = this.#batch;
    this.#batch = [];
    if (batch.length > 0 && !this.failure) this.#write(encodeMessage(batch));
  }

  close(): void {
    this.end(new EagerError('CANCELLED', 'The stream is no longer needed.'));
  }

  /** What is unanswered fails, and is never sent again. */
  end(error: EagerError): void {
    if (this.failure) return;
    this.failure = error;
    if (this.#askers.size > 0) this.#socket.terminate();
    else this.#socket.close();
    this.onBroken(error);
    const askers = [...this.#askers.values()];
    this.#askers.clear();
    for (const onAnswer of askers) onAnswer({ error });
  }

  #write(message: string | Uint8Array[]): void {
    if (this.#early) return void this.#early.push(message);
    if (typeof message === 'string') return this.#socket.send(message);
    const fragments = fragmentsOf(message);
    for (const [at, fragment] of fragments.entries()) this.#socket.send(fragment, { fin: at === fragments.length - 1 });
  }

  #receive(frame: Buffer | Buffer[]): void {
    const parts = Array.isArray(frame) ? splitFrame(frame) : { json: [frame], payload: undefined };
    const [text, payload] = [join(parts.json), parts.payload && join(parts.payload)];
    const replies = JSON.parse(Buffer.from(text.buffer, text.byteOffset, text.length).toString()) as StreamReply[];
    for (const { id, result, error } of replies) {
      if (this.failure) return;
      const onAnswer = this.#askers.get(id as number);
      // What was only told has failed, so the two tasks no longer agree on what the session holds.
      if (!onAnswer) return this.end(unavailable(this.peer.name, `it answered "${error!.message}"`));
      this.#askers.delete(id as number);
      onAnswer(error ? { error: EagerError.fromBody(error) } : { result, payload });
    }
    if (this.#askers.size === 0) this.onIdle?.();
  }

  async #refused(response: IncomingMessage): Promise<void> {
    const { error } = (await json(response).catch(() => ({}))) as { error?: ErrorBody };
    if (error) this.end(blame(this.peer.name, EagerError.fromBody(error)));
    else this.#broke(new Error(`it answers with the status ${response.statusCode}`));
  }

  #broke(cause: Error): void {
    if (!this.failure) this.end(this.peer.interrupted(cause));
  }
}
