/** Takes one list of commands through a session: in order, and up to its first failure. */
import type { Command } from '../protocol/commands.js';
import type { EagerError } from '../protocol/errors.js';
import { parseCommand } from '../protocol/validate.js';
import { ListContext, type Context, type ListOptions, type Report } from './commands/context.js';
import { actsOnArrival, handle } from './commands/index.js';
import type { Executor } from './executor.js';
import type { Session } from './session.js';
import { aborted, Task } from './task.js';
import { executorOf, type Waiter } from './turns.js';

export interface ListObserver {
  /** Called once for each command, as soon as its outcome is known. */
  onSettled?(task: Task): void;
  /** Called once, when the list is accepted and nothing that a caller waits for is left. */
  onAnswerable?(): void;
}

export class CommandList implements Waiter {
  readonly tasks: Task[];
  /** The commands up to the first that is malformed. */
  readonly commands: Command[] = [];
  /** Whether the list was answered before it had been run. */
  deferred = false;

  readonly #context: ListContext;
  /** The executors that the list has had its turn on, by name. */
  readonly #executors = new Map<string, Executor>();
  /** The executors in whose lines the list stands, and how many of its commands on each are unsettled. */
  readonly #lines = new Map<string, number>();
  #malformed: EagerError | undefined;
  #failure: EagerError | undefined;
  /** Set once no further command may be accepted, to the error that the rest get. */
  #stop: EagerError | undefined;
  #accepted = false;
  #unsettled: number;
  /** Accepted commands that the answer waits for. */
  readonly #awaited = new Set<Task>();
  #wake: (() => void) | undefined;

  constructor(
    private readonly session: Session,
    inputs: readonly unknown[],
    private readonly options: ListOptions & ListObserver,
  ) {
    this.#context = new ListContext(session, this, options);
    this.tasks = inputs.map((input, index) => new Task(index, input, this.#onSettled));
    this.#unsettled = inputs.length;
    try {
      for (const input of inputs) this.commands.push(parseCommand(input));
    } catch (error) {
      this.#malformed = session.toPublicError(error);
    }
    for (const name of this.commands.map(executorOf)) this.#lines.set(name, (this.#lines.get(name) ?? 0) + 1);
  }

  /** Whether the caller should be slowed, because an executor of this list is past its in-flight limit. */
  get congested(): boolean {
    const last = this.commands.at(-1);
    return !this.#accepted && last !== undefined && this.session.isCongested(executorOf(last));
  }

  wake(): void {
    this.#wake?.();
  }

  /** Drops the commands that are not accepted yet. */
  stop(error: EagerError): void {
    this.#stop ??= error;
    this.wake();
  }

  /** Drops everything that is unfinished on the list's executors. */
  cancel(error: EagerError): void {
    this.stop(error);
    for (const executor of this.#executors.values()) executor.cancel(error);
  }

  /** Runs synchronously for as long as it has nothing to wait for. */
  async accept(): Promise<void> {
    const { turns } = this.session;
    turns.arrive(this);
    let index = 0;
    let current: Executor | undefined;
    for (; index < this.commands.length; index++) {
      const [command, task] = [this.commands[index]!, this.tasks[index]!];
      const name = executorOf(command);
      if (this.#stop) break;
      if (actsOnArrival(command)) {
        this.#acceptControl(command, task);
        continue;
      }
      // What follows on another executor cannot be taken back, so it waits to learn of a failure here.
      const leaving = current && !current.async && this.#executors.get(name) !== current;
      if (leaving) await this.#until(() => this.#awaited.size === 0);
      if (!this.#executors.has(name) && !turns.hasTurn(this, name)) await this.#until(() => turns.hasTurn(this, name));
      if (this.#stop) break;

      const executor = this.#findExecutor(name, task);
      if (!executor) continue;
      if (executor.full) {
        executor.onRoom = () => this.wake();
        await this.#until(() => !executor.full);
        executor.onRoom = undefined;
        if (this.#stop) break;
      }
      const waiting = this.#acceptCommand(command, task, (current = executor));
      if (waiting) await waiting;
    }
    this.#context.end();

    // Which failure is the first is known only once a synchronous executor has run what came before.
    if (index < this.tasks.length && current && !current.async) {
      while (this.#awaited.size > 0) await new Promise<void>((resolve) => (this.#wake = resolve));
    }
    for (const task of this.tasks.slice(index)) this.#refuse(task, this.#stop ?? this.#malformed!);
    this.#accepted = true;
    turns.accepted(this);
    this.#progress();
  }

  async #until(ready: () => boolean): Promise<void> {
    while (!this.#stop && !ready()) await new Promise<void>((resolve) => (this.#wake = resolve));
  }

  #findExecutor(name: string, task: Task): Executor | undefined {
    try {
      const executor = this.#context.executorNamed(name);
      this.#executors.set(name, executor);
      return executor;
    } catch (error) {
      this.#refuse(task, this.session.toPublicError(error));
      return undefined;
    }
  }

  #acceptControl(command: Command, task: Task): void {
    try {
      const context = this.#context.for(task, this.#context.executorNamed(executorOf(command)), undefined);
      task.result = (handle(command, context) as Report)();
    } catch (error) {
      return this.#refuse(task, this.session.toPublicError(error));
    }
    task.settle();
  }

  /** Returns a promise only when the command's handler has to wait. */
  #acceptCommand(command: Command, task: Task, executor: Executor): Promise<void> | undefined {
    const halt = executor.async ? (executor.halt ?? this.#failure) : undefined;
    const context = this.#context.for(task, executor, halt);
    let report;
    try {
      report = handle(command, context);
    } catch (error) {
      return void this.#enqueue(context, undefined, error);
    }
    if (!(report instanceof Promise)) return void this.#enqueue(context, report);
    return report.then(
      (ready) => this.#enqueue(context, ready),
      (error: unknown) => this.#enqueue(context, undefined, error),
    );
  }

  #enqueue(context: Context, report: Report | undefined, thrown?: unknown): void {
    const { task, executor } = context;
    // The executor may have failed while the handler was waiting.
    const halt = context.halt ?? executor.halt;
    context.end();
    if (task.settled) return task.commitBookkeeping();

    const started = task.enqueuedSteps !== undefined;
    // So may the list, while a handler that never had to wait was returning.
    if (this.#stop && !started) return this.#refuse(task, this.#stop);
    const error = report ? this.#lostInput(task, halt) : this.session.toPublicError(thrown);
    if (report) task.report = report;
    if (error && started) {
      task.fail(error);
      // With steps on a device, it fails as a command that ran. One that only waited is refused in its place in the queue.
      task.halts = task.steps.length > 0;
      if (!task.halts) task.revert(error);
    } else if (error && executor.async && !(halt && error.code === 'ABORTED')) {
      return this.#refuse(task, error);
    } else if (error) {
      task.revert(error);
      task.fail(error);
    }
    if (error && (!executor.async || (started && !task.halts))) this.#stop = aborted(error);

    // Names on an asynchronous executor do not depend on how soon a failure was noticed.
    if (executor.async) task.commitBookkeeping();
    if (halt && task.computes && !started) {
      task.revert(aborted(halt));
      return task.settle();
    }
    if (task.waits || error || !executor.async || this.options.waitForAll) this.#awaited.add(task);
    else if (task.computes) this.deferred = true;
    executor.enqueue(task);
  }

  /** An input that is known to have failed refuses a command, unless a halt is about to abort it anyway. */
  #lostInput(task: Task, halt: EagerError | undefined): EagerError | undefined {
    if (halt && task.computes) return undefined;
    return task.steps.find((step) => !step.dispatched && step.inputFailure)?.inputFailure;
  }

  #refuse(task: Task, error: EagerError): void {
    this.#stop ??= aborted(error);
    task.revert(error);
    task.settle();
  }

  readonly #onSettled = (task: Task): void => {
    const command = this.commands[task.index];
    const name = command && executorOf(command);
    if (name !== undefined) {
      this.session.turns.settled(name);
      if (this.#lines.has(name)) this.#lines.set(name, this.#lines.get(name)! - 1);
    }
    if (task.error && !this.#failure) {
      const executor = name === undefined ? undefined : this.#executors.get(name);
      if (task.error.code === 'CANCELLED') this.#stop ??= task.error;
      else if (executor?.async === false) this.#stop = aborted(task.error);
      if (task.halts || this.#stop) this.#failure = task.error;
    }
    this.#unsettled--;
    this.#awaited.delete(task);
    this.options.onSettled?.(task);
    if (this.#accepted) this.#progress();
    else this.wake();
  };

  #answered = false;

  #progress(): void {
    const { session } = this;
    const finished = this.#unsettled === 0;
    for (const [name, unsettled] of this.#lines) {
      // A synchronous executor starts a list only when the last one's commands on it have finished.
      if (unsettled > 0 && this.#executors.get(name)?.async === false) continue;
      this.#lines.delete(name);
      session.turns.leave(this, name);
    }
    if (!this.#answered && this.#awaited.size === 0) {
      this.#answered = true;
      this.options.onAnswerable?.();
    }
    if (finished) session.finished(this);
  }
}
