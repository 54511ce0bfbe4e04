/** Takes one list of commands through a session: in order, and up to its first failure. */
import type { Command } from '../protocol/commands.js';
import type { EagerError } from '../protocol/errors.js';
import { namesPromisedBy, pendingResultOf } from '../protocol/pending.js';
import { parseCommand } from '../protocol/validate.js';
import { microseconds } from './clock.js';
import type { Context, ListOptions, Report } from './commands/context.js';
import { handle } from './commands/index.js';
import { ListContext } from './commands/list-context.js';
import type { Executor } from './executor.js';
import { atOnce } from './names.js';
import { partsOf, type Part, type Whole } from './part.js';
import { CommandSpan } from './profile.js';
import type { Session } from './session.js';
import { aborted, Task } from './task.js';

export interface ListObserver {
  /** Whether only a command with an `id` needs a result. */
  needsIds?: boolean;
  /** Called once for each command, as soon as its outcome is known. */
  onSettled?(task: Task): void;
  /** Called once, when nothing that a caller waits for is left. */
  onAnswerable?(): void;
}

/** An error, which bears on the commands after `index`. */
interface Mark {
  readonly index: number;
  readonly error: EagerError;
}

/** The mark's error, if the command at `index` comes after it. */
function bearing(mark: Mark | undefined, index: number): EagerError | undefined {
  return mark && mark.index < index ? mark.error : undefined;
}

async function untilRoom(part: Part, executor: Executor, isStopped: () => boolean): Promise<void> {
  executor.onRoom = () => part.wake();
  await part.until(() => isStopped() || !executor.full);
  executor.onRoom = undefined;
}

/** A long list lets other tenants have their turns after each run of so many commands. */
const commandsInTurn = 128;

/** Returns a promise only when there is a wait. */
function untilTurn(part: Part, { tenant }: Session, isStopped: () => boolean): Promise<void> | undefined {
  let hasTurn = false;
  tenant.pace!(commandsInTurn, () => {
    hasTurn = true;
    part.wake();
  });
  return hasTurn ? undefined : part.until(() => hasTurn || isStopped());
}

let listCount = 0;

export class CommandList implements Whole {
  readonly number = ++listCount;
  readonly tasks: Task[];
  /** Whether the list was answered before it had been run. */
  deferred = false;

  readonly #context: ListContext;
  readonly #arrival = microseconds();
  /** They hold the commands up to the first that is malformed. */
  readonly #parts: Part[];
  readonly #malformed: EagerError | undefined;
  /** The first failure of a command that was accepted. */
  #failure: Mark | undefined;
  /** Set once no further command may be accepted, to the error that the rest get. */
  #stop: Mark | undefined;
  /** Whether every part is accepted or stalled. */
  #started = false;
  #answered = false;
  #unaccepted: number;
  #unsettled: number;
  /** How many commands the answer waits for. */
  #awaited = 0;
  /** How many a synchronous executor has yet to finish. */
  #running = 0;
  #resume: (() => void) | undefined;

  constructor(
    private readonly session: Session,
    inputs: readonly unknown[],
    private readonly options: ListOptions & ListObserver,
  ) {
    this.#context = new ListContext(session, options);
    this.#context.holdCommands(inputs.length);
    this.tasks = inputs.map((input, index) => new Task(index, input, this.#onSettled));
    this.#unsettled = inputs.length;
    const commands: Command[] = [];
    try {
      for (const input of inputs) commands.push(parseCommand(input));
    } catch (error) {
      this.#malformed = session.toPublicError(error);
    }
    session.tenant.tally.countList(inputs, commands);
    this.#parts = partsOf(this, commands);
    this.#unaccepted = this.#parts.length;
    for (const part of this.#parts) {
      for (let index = part.start; index < part.end; index++) this.tasks[index]!.part = part;
    }
  }

  /** Whether the caller should be slowed, because an executor of this list is past its in-flight limit. */
  get congested(): boolean {
    return this.#unaccepted > 0 && this.session.isCongested(this.#parts.at(-1)!.line);
  }

  wake(): void {
    this.#resume?.();
  }

  /** Drops the commands that are not accepted yet. */
  stop(error: EagerError): void {
    this.#stopAfter(-1, error);
  }

  /** Drops everything that is unfinished on the list's executors. */
  cancel(error: EagerError): void {
    this.stop(error);
    for (const executor of new Set(this.#parts.map(({ executor }) => executor))) executor?.cancel(error);
  }

  /** Runs synchronously for as long as it has nothing to wait for. */
  async accept(): Promise<void> {
    const isQuiet = (): boolean => this.#running === 0;
    for (const part of this.#parts) this.session.turns.arrive(part);
    for (const part of this.#parts) {
      // What follows on another executor cannot be taken back, so it waits to learn of a failure on a synchronous one.
      if (!isQuiet() && (this.#stop || !part.isControl)) await this.#until(isQuiet);
      void this.#acceptPart(part);
      if (!this.#canPass(part)) await this.#until(() => this.#canPass(part));
    }
    if (this.#malformed) {
      if (!isQuiet()) await this.#until(isQuiet);
      for (const task of this.tasks.slice(this.#parts.at(-1)?.end)) {
        this.#refuse(task, bearing(this.#stop, task.index) ?? this.#malformed);
      }
    }
    this.#started = true;
    if (this.#unaccepted > 0) this.#promiseRest();
    this.#progress();
  }

  async #until(ready: () => boolean): Promise<void> {
    while (!ready()) await new Promise<void>((resolve) => (this.#resume = resolve));
  }

  /** A stalled part of an asynchronous executor may be waiting for the very commands that come after it. */
  #canPass({ accepted, stalled, executor, executorName }: Part): boolean {
    return accepted || (stalled && (executor ?? this.#context.findExecutor(executorName))?.async === true);
  }

  async #acceptPart(part: Part): Promise<void> {
    const { turns } = this.session;
    const isStopped = (): boolean => bearing(this.#stop, part.next) !== undefined;
    if (!part.isControl && !turns.hasTurn(part)) await part.until(() => isStopped() || turns.hasTurn(part));
    for (; part.next < part.end && !isStopped(); part.next++) {
      if (part.next % commandsInTurn === 0 && part.next > 0 && !part.isControl && this.session.tenant.pace) {
        const turn = untilTurn(part, this.session, isStopped);
        if (turn) await turn;
        if (isStopped()) break;
      }
      const command = part.commands[part.next - part.start]!;
      const task = this.tasks[part.next]!;
      const executor = this.#findExecutor(part, task);
      if (!executor) continue;
      if (part.isControl) {
        this.#acceptControl(command, task, executor);
        continue;
      }
      part.executor = executor;
      if (executor.full) {
        await untilRoom(part, executor, isStopped);
        if (isStopped()) break;
      }
      const waiting = this.#acceptCommand(command, task, executor);
      if (waiting) await waiting;
      // A handler that waits may halt, or be halted, before it has bound its names, and the list goes on to use them.
      const isCutShort = waiting && (task.halts || task.error?.code === 'ABORTED');
      if (part.stalled || isCutShort) this.#keepFailure(command, task, part);
      if (!task.error || !executor.async) continue;
      // What was meant for a trace must not bind its names outside one.
      if (command.type === 'trace.start') this.#stopAfter(task.index, aborted(task.error));
      this.#releaseAnyway(command, task, executor);
    }

    // Which failure is the first is known only once a synchronous executor has run what came before.
    if (part.next < part.end && part.executor?.async === false) await part.until(() => this.#running === 0);
    for (; part.next < part.end; part.next++) {
      const task = this.tasks[part.next]!;
      this.#refuse(task, this.#stop!.error);
      if (part.stalled) this.#keepFailure(part.commands[part.next - part.start]!, task, part);
    }
    part.accepted = true;
    if (--this.#unaccepted === 0) this.#context.end();
    turns.accepted(part);
    this.#leaveLine(part);
    this.#progress();
  }

  #findExecutor({ executorName }: Part, task: Task): Executor | undefined {
    try {
      return this.#context.executorNamed(executorName);
    } catch (error) {
      return void this.#refuse(task, this.session.toPublicError(error));
    }
  }

  #acceptControl(command: Command, task: Task, executor: Executor): void {
    task.result = (handle(command, this.#context.for(task, executor, undefined)) as Report)();
    task.settle();
  }

  /** Returns a promise only when the command's handler has to wait. */
  #acceptCommand(command: Command, task: Task, executor: Executor): Promise<void> | undefined {
    const halt = executor.async ? (executor.halt ?? bearing(this.#failure, task.index)) : undefined;
    const context = this.#context.for(task, executor, halt);
    const { profile } = this.session;
    task.isHeard = !this.options.needsIds || command.id != null;
    if (profile) task.span = new CommandSpan(profile, command, task.index, this.#arrival);
    let report;
    try {
      report = handle(command, context);
    } catch (error) {
      return void this.#enqueue(context, undefined, error);
    }
    return report instanceof Promise ? this.#enqueueLater(context, report) : void this.#enqueue(context, report);
  }

  #enqueueLater(context: Context, report: Promise<Report>): Promise<void> {
    return report.then(
      (ready) => this.#enqueue(context, ready),
      (error: unknown) => this.#enqueue(context, undefined, error),
    );
  }

  /** Hands a command to its executor once its handler has returned a report, or has thrown. */
  #enqueue(context: Context, report: Report | undefined, thrown?: unknown): void {
    const { task, executor } = context;
    // The executor may have failed while the handler was waiting.
    const halt = context.halt ?? executor.halt;
    context.end();
    task.span?.accepted();
    if (task.settled) return task.commitBookkeeping();

    const started = task.enqueuedSteps !== undefined;
    // So may the list, while a handler that never had to wait was returning.
    const stop = bearing(this.#stop, task.index);
    if (stop && !started) return this.#refuse(task, stop);
    const error = report ? this.#lostInput(task, halt) : this.session.toPublicError(thrown);
    if (report) task.report = report;
    // Nobody would hear that a command was refused once it has been answered, so that halts the executor.
    const isUnheard = task.promised && !halt;
    if (error && (started || isUnheard)) {
      task.fail(error);
      // One that has only waited is refused in its place in the queue.
      task.halts = task.steps.length > 0 || task.hasRun || isUnheard;
      if (!task.halts) task.revert(error);
    } else if (error && executor.async && !(halt && error.code === 'ABORTED')) {
      return this.#refuse(task, error);
    } else if (error) {
      task.revert(error);
      task.fail(error);
    }
    if (error && (!executor.async || (started && !task.halts))) this.#stopAfter(task.index, aborted(error));

    // Names on an asynchronous executor do not depend on how soon a failure was noticed.
    if (executor.async) task.commitBookkeeping();
    if (halt && task.computes && !started) {
      task.revert(aborted(halt));
      return task.settle();
    }
    task.isRunning = !executor.async;
    this.#running += Number(task.isRunning);
    if (task.waits || error || !executor.async || this.options.waitForAll) this.#await(task);
    else if (task.computes) this.deferred = true;
    executor.enqueue(task);
  }

  #await(task: Task): void {
    if (!task.isAwaited) this.#awaited++;
    task.isAwaited = true;
  }

  /** An input that is known to have failed refuses a command, unless a halt is about to abort it anyway. */
  #lostInput(task: Task, halt: EagerError | undefined): EagerError | undefined {
    if (halt && task.computes) return undefined;
    for (const step of task.steps) if (!step.dispatched && step.inputFailure) return step.inputFailure;
    return undefined;
  }

  #refuse(task: Task, error: EagerError): void {
    this.#stopAfter(task.index, aborted(error));
    task.revert(error);
    task.settle();
  }

  #stopAfter(index: number, error: EagerError): void {
    if (this.#stop && this.#stop.index <= index) return;
    this.#stop = { index, error };
    for (const part of this.#parts) part.wake();
  }

  /** Lets the answer go ahead of the stalled commands, unless it needs their results. */
  #promiseRest(): void {
    if (!this.options.onAnswerable) return;
    const mustWait = this.options.waitForAll ?? this.congested;
    for (const { commands, start, next, end } of this.#parts) {
      for (const task of this.tasks.slice(next, end).filter(({ settled }) => !settled)) {
        task.pending = mustWait ? undefined : pendingResultOf(commands[task.index - start]!);
        if (!task.pending) this.#await(task);
      }
    }
  }

  /** A command that was to make a tensor leaves its error under the name, as it would have with a handle to fail. */
  #keepFailure(command: Command, { error, promised }: Task, { executor }: Part): void {
    // Another task keeps its caller's errors itself, and would never release the name.
    if (this.session.closed || this.session.forTask !== undefined) return;
    if (!error || !(promised || executor?.async)) return;
    const replace = 'replace' in command && command.replace;
    for (const name of namesPromisedBy(command)) this.#context.names.keepFailure(name, error, replace);
  }

  /** Where the list goes on past an op that failed, a `release` after it would work, and so must the op's own. */
  #releaseAnyway(command: Command, { index }: Task, { trace }: Executor): void {
    if (command.type !== 'op' || !command.release || bearing(this.#stop, index + 1)) return;
    for (const name of command.release) this.#context.namesIn(trace).unbind(atOnce, name);
  }

  readonly #onSettled = (task: Task): void => {
    const { part, error, index } = task;
    if (error) this.session.tenant.tally.countFailure(task.input, error.code);
    if (error && !bearing(this.#failure, index)) {
      if (error.code === 'CANCELLED' && error.reason !== 'QUEUE_CLOSED') this.#stopAfter(index, error);
      else if (part?.executor?.async === false) this.#stopAfter(index, aborted(error));
      if (task.halts || bearing(this.#stop, index + 1)) this.#failure = { index, error };
    }
    this.#unsettled--;
    this.#awaited -= Number(task.isAwaited);
    this.#running -= Number(task.isRunning);
    if (part) {
      part.unsettled--;
      this.session.turns.settled(part);
    }
    this.options.onSettled?.(task);
    if (part?.accepted) this.#leaveLine(part);
    else part?.wake();
    this.#progress();
  };

  /** A synchronous executor starts a list only when the last one's commands on it have finished. */
  #leaveLine(part: Part): void {
    if (part.unsettled === 0 || part.executor?.async !== false) this.session.turns.leave(part);
  }

  #progress(): void {
    if (!this.#started) return this.wake();
    if (!this.#answered && this.#awaited === 0) {
      this.#answered = true;
      if (this.#unaccepted > 0 && this.options.onAnswerable) this.#markPromised();
      this.options.onAnswerable?.();
    }
    if (this.#unsettled > 0 || this.#unaccepted > 0) return;
    this.#context.letGo();
    this.session.finished(this);
  }

  #markPromised(): void {
    for (const { next, end } of this.#parts) {
      for (const task of this.tasks.slice(next, end)) if (!task.settled) this.deferred = task.promised = true;
    }
  }
}
