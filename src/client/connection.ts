/** A session's stream: it batches commands, matches replies, and remembers why a tensor failed. */
import type { Command, CommandType, Progress, Result, StreamReply } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import { maximumOperands } from '../protocol/limits.js';
import type { Channel } from './channel.js';
import { Outbox } from './outbox.js';
import { apart, Receipts, type Group } from './receipts.js';
import { notWhileTracing, type Recording } from './recording.js';

type OperandField = 'value' | 'inputs' | 'indices' | 'gradients' | 'learningRate' | 'outputGradients' | 'bytes';

/** A command as the client writes it, with bytes where the server will see a range. */
export type Outgoing<Type extends CommandType = CommandType> = Type extends CommandType
  ? { [Field in keyof Command<Type>]: Field extends OperandField ? unknown : Command<Type>[Field] }
  : never;

interface Request {
  resolve(result: Result): void;
  reject(error: EagerError): void;
  onProgress?: ((progress: Progress) => void) | undefined;
}

/** A long run of commands goes out in parts, so that the server starts on it early. */
const commandsPerMessage = 512;
const releaseMilliseconds = 10;
const failuresRemembered = 10_000;

export class Connection {
  /** While a traced function's body runs, commands go here and not to the server. */
  recording: Recording | undefined;
  /** What stops each call that is waiting on a queue or for a `send`. */
  readonly blockingCalls = new Set<AbortController>();
  readonly #outbox: Outbox;
  readonly #requests = new Map<number, Request>();
  readonly #failures = new Map<string, EagerError>();
  /** By variable, the first update that failed since its failure was last thrown. */
  readonly #failedUpdates = new Map<string, EagerError>();
  readonly #receipts = new Receipts();
  #issuesReceipts = false;
  #batch: Outgoing[] = [];
  #group: Group | undefined;
  /** Whether the batch has a command that could fail with nobody waiting to hear. */
  #batchHasWork = false;
  /** Whether it has any command but releases. */
  #batchIsUrgent = false;
  #releaseTimer: ReturnType<typeof setTimeout> | undefined;
  #nextId = 1;
  #nameCount = 0;
  #unreported: EagerError | undefined;
  #closed: EagerError | undefined;

  constructor(private readonly channel: Channel) {
    this.#outbox = new Outbox(channel);
    channel.receiver = {
      onReplies: (replies) => this.#receive(replies),
      onLost: (error) => this.close(error),
      isWaiting: () => this.#requests.size > 0,
    };
  }

  get isClosed(): boolean {
    return this.#closed !== undefined;
  }

  /** Whether commands are waiting in the client, for the answer that an earlier one needs. */
  get isHolding(): boolean {
    return this.#outbox.isHolding;
  }

  /** The sign keeps these apart from the names that callers give to a function's inputs and outputs. */
  freshName(): string {
    return `%${this.#nameCount++}`;
  }

  /** Until there is a variable or a tape, only the lists that are cut short pay for a receipt. */
  issueReceipts(): void {
    this.#issuesReceipts = true;
  }

  send(command: Outgoing, group: Group): void {
    if (this.recording) return void this.recording.commands.push(command);
    this.#join(group);
    this.#add(command);
    this.#batchHasWork = true;
  }

  request<Type extends CommandType>(
    command: Outgoing<Type> & { type: Type },
    group: Group,
    onProgress?: Request['onProgress'],
  ): Promise<Result<Type>> {
    return new Promise<Result>((resolve, reject) => {
      if (this.recording) throw notWhileTracing(`wait for "${command.type}", since nothing runs until it is called`);
      this.#join(group);
      this.#add({ ...command, id: this.#expect({ resolve, reject, onProgress }) });
    }) as Promise<Result<Type>>;
  }

  /** A request that goes ahead only if all earlier work has succeeded, or its failure has been thrown. */
  async requestAfterSuccess(command: Outgoing, onProgress?: Request['onProgress']): Promise<Result> {
    const group = apart();
    this.#joinAfter(group, 'all');
    const reply = new Promise<Result>((resolve, reject) =>
      this.#add({ ...command, id: this.#expect({ resolve, reject, onProgress }) }),
    );
    return reply.catch((error: EagerError) => {
      if (error.code !== 'ABORTED') throw error;
      this.takeUnreported();
      throw error.cause ?? error;
    });
  }

  /** Sends a list of its own, past any commands that are held. */
  async requestAhead<Type extends CommandType>(
    commands: readonly (Outgoing<Type> & { type: Type })[],
  ): Promise<Result<Type>[]> {
    if (this.#closed) throw this.#closed;
    const list: Outgoing[] = [];
    const replies = commands.map(
      (command) =>
        new Promise<Result>((resolve, reject) => list.push({ ...command, id: this.#expect({ resolve, reject }) })),
    );
    this.#outbox.sendAhead(list);
    return Promise.all(replies) as Promise<Result<Type>[]>;
  }

  /** Sends a whole trace in the same way. If it fails there is no signature, and its calls fail with its error. */
  traceAhead(commands: readonly Outgoing[]): Promise<Result<'trace.end'> | undefined> {
    return new Promise<Result | undefined>((resolve) => {
      if (this.#closed) return resolve(undefined);
      const open: string[] = [];
      const list = commands.map((command) => {
        if (command.type === 'trace.start') open.push(command.name);
        if (command.type !== 'trace.end') return command;
        const name = open.pop()!;
        const settle = open.length === 0 ? resolve : () => {};
        const reject = (error: EagerError): void => {
          this.blame(name, (error.code === 'ABORTED' && error.cause) || error);
          settle(undefined);
        };
        return { ...command, id: this.#expect({ resolve: settle, reject }) };
      });
      this.#outbox.sendAhead(list);
    }) as Promise<Result<'trace.end'> | undefined>;
  }

  /** Runs `turn` once every earlier command has gone out. So what it sends ahead keeps its place in the order. */
  inTurn(turn: () => void): void {
    this.cut();
    if (this.isHolding) this.#outbox.hold(turn);
    else turn();
  }

  /** Holds back the commands that `issue` makes, and all later ones, until `complete` has filled in what they lack. */
  postpone<Issued>(issue: () => Issued, complete: (issued: Issued) => Promise<void>): Issued {
    this.cut();
    const issued = issue();
    const batch = this.#takeBatch(true);
    this.#outbox.hold(() => complete(issued).then(() => this.#outbox.sendAhead(batch)));
    return issued;
  }

  /**
   * Sends a change to variables, which goes ahead only if its step has succeeded so far. The step is the work that its
   * operands belong to. When they do not tell, it could be any.
   */
  update(command: Outgoing, variables: readonly string[], operandGroups: Iterable<Group>, ownGroup: Group): void {
    if (this.recording) {
      for (const name of variables) this.recording.updates.add(name);
      return this.send(command, ownGroup);
    }
    const step = [...operandGroups].filter(({ outermost }) => !outermost);
    this.#joinAfter(step[0] ?? ownGroup, step.length > 0 ? step : 'all');
    const reject = (error: EagerError): void => {
      for (const name of variables) if (!this.#failedUpdates.has(name)) remember(this.#failedUpdates, name, error);
      if (command.type === 'call') for (const name of command.outputs as string[]) this.blame(name, error);
    };
    command.id = this.#expect({ resolve() {}, reject });
    this.#add(command);
    this.#batchHasWork = true;
  }

  /** Sends a command that goes ahead only if its group's work has succeeded so far. */
  sendAfterSuccess(command: Outgoing, group: Group): void {
    if (this.recording) return this.send(command, group);
    this.#joinAfter(group, [group]);
    this.#add(command);
    this.#batchHasWork = true;
  }

  release(name: string): void {
    if (this.#closed) return;
    const last = this.#batch.at(-1);
    if (last?.type === 'release' && last.names.length < maximumOperands) last.names.push(name);
    // The failure of a command with an id would not tell which names it left.
    else if (last?.type !== 'op' || last.id != null || last.release?.length === maximumOperands)
      this.#batch.push({ type: 'release', names: [name] });
    else if (last.release) last.release.push(name);
    else last.release = [name];
    // Releases alone wait a moment, since in a loop the next step's message can take them along.
    if (this.#releaseTimer) return;
    this.#releaseTimer = setTimeout(() => {
      this.#releaseTimer = undefined;
      this.#flush(this.#issuesReceipts);
    }, releaseMilliseconds);
  }

  /** Says why a name was never bound, for the commands that will find it unknown. */
  blame(name: string, error: EagerError): void {
    remember(this.#failures, name, error);
  }

  hasFailed(name: string): boolean {
    return this.#failures.has(name);
  }

  /** For a read that failed: why the command that was to make this tensor failed, or an update of this variable. */
  takeFailure(name: string, group: Group): EagerError | undefined {
    this.#receipts.acknowledge(group);
    const failure = this.#failures.get(name);
    if (failure) this.#unreported = undefined;
    const failedUpdate = this.takeFailedUpdate(name, group);
    return failure ?? failedUpdate;
  }

  takeFailedUpdate(name: string, group: Group): EagerError | undefined {
    const failure = this.#failedUpdates.get(name);
    if (!failure) return undefined;
    this.#failedUpdates.delete(name);
    this.#receipts.acknowledge(group);
    this.#receipts.acknowledgeFailed();
    return failure;
  }

  /** The first failure that no read has brought to light. */
  takeUnreported(): EagerError | undefined {
    const failure = this.#unreported ?? this.#failedUpdates.values().next().value;
    this.#unreported = undefined;
    this.#failedUpdates.clear();
    this.#receipts.acknowledgeFailed();
    return failure;
  }

  /** Sends the batch although its work goes on. */
  cut(): void {
    this.#flush(true);
  }

  close(reason: EagerError): void {
    this.#closed ??= reason;
    for (const request of this.#requests.values()) request.reject(this.#closed);
    this.#requests.clear();
    this.channel.close();
  }

  /**
   * A list stops at its first failure. Commands of different groups never share one, so that a mistake in one piece
   * of work does not abort another that happened to run in the same tick.
   */
  #join(group: Group): void {
    if (group !== this.#group && this.#batchIsUrgent) this.#flush(this.#issuesReceipts);
    else if (this.#batch.length >= commandsPerMessage) this.cut();
    // Sending that batch may have been too much for a channel with no socket.
    if (this.#closed) throw this.#closed;
    this.#group = group;
  }

  /** The next command is aborted if a list of the `earlier` groups has failed, and the caller has not heard. */
  #joinAfter(group: Group, earlier: readonly Group[] | 'all'): void {
    this.#join(group);
    for (const name of this.#receipts.of(earlier)) this.#add({ type: 'describe', name });
  }

  #add(command: Outgoing): void {
    this.#batch.push(command);
    if (!this.#batchIsUrgent) queueMicrotask(() => this.#batchIsUrgent && this.#flush(this.#issuesReceipts));
    this.#batchIsUrgent = true;
  }

  #expect(request: Request): number {
    this.#requests.set(this.#nextId, request);
    return this.#nextId++;
  }

  #flush(withReceipt: boolean): void {
    if (this.#batch.length === 0 || this.#closed) return;
    this.#outbox.send(this.#takeBatch(withReceipt));
  }

  #takeBatch(withReceipt: boolean): Outgoing[] {
    const batch = this.#batch;
    if (withReceipt && this.#batchHasWork) batch.push(this.#receiptFor(this.#group!));
    this.#batch = [];
    this.#batchHasWork = this.#batchIsUrgent = false;
    return batch;
  }

  #receiptFor(group: Group): Outgoing {
    const name = this.freshName();
    const settle = (error?: EagerError): void => {
      if (error) this.blame(name, error);
      this.#receipts.settle(group, name, !error);
      this.release(name);
    };
    const id = this.#expect({ resolve: () => settle(), reject: settle });
    return { type: 'put', name, value: this.#receipts.issue(group, name) ?? true, id };
  }

  #receive(replies: readonly StreamReply[]): void {
    for (const reply of replies) {
      if (reply.progress) {
        this.#report(reply.progress);
        continue;
      }
      const request = this.#requests.get(reply.id as number);
      this.#requests.delete(reply.id as number);
      if (!reply.error) request?.resolve(reply.result!);
      else if (request) request.reject(this.#rootOf(EagerError.fromBody(reply.error)));
      else this.#noteFailure(reply, this.#rootOf(EagerError.fromBody(reply.error)));
    }
  }

  #report({ id, ...progress }: NonNullable<StreamReply['progress']>): void {
    const onProgress = this.#requests.get(id as number)?.onProgress;
    // What the caller's function throws must not lose the replies that came with this one.
    if (onProgress) queueMicrotask(() => onProgress(progress));
  }

  #noteFailure({ type, outputs = [], names = [] }: StreamReply, error: EagerError): void {
    // With no type, a whole message was refused, and there is no telling which requests went with it.
    if (type === undefined) return this.close(error);
    for (const name of names) this.release(name);
    if (type !== 'release') this.#unreported ??= error;
    for (const name of outputs) this.blame(name, error);
  }

  /** A failed command binds no name, so what uses its output, or comes after that, hears only that it is unknown. */
  #rootOf(error: EagerError): EagerError {
    const { reason, subject = '' } = (error.code === 'ABORTED' && error.cause) || error;
    return (reason === 'NAME_UNKNOWN' && this.#failures.get(subject)) || error;
  }
}

function remember(failures: Map<string, EagerError>, name: string, error: EagerError): void {
  if (failures.set(name, error).size > failuresRemembered) failures.delete(failures.keys().next().value!);
}
