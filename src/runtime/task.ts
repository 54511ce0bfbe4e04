import type { Result } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import type { PendingResult } from '../protocol/pending.js';
import type { HostTensor } from '../protocol/tensor.js';
import { appended, none } from './short-lists.js';
import type { Device, DeviceStep, Outcome, Work } from './devices/device.js';
import type { Handle } from './handle.js';
import type { Part } from './part.js';
import type { CommandSpan } from './profile.js';
import type { Quota } from './quota.js';

/** Something that a command changed when it was accepted, before it was known to succeed. */
export interface Change {
  commit(): void;
  undo(): void;
}

export interface StepObserver {
  /** Puts the device's error into the caller's terms. */
  explain?(error: EagerError): EagerError;
  succeeded?(outputs: readonly Handle[]): void;
  /** Says why the value of a read cannot be kept, if it cannot. */
  refuses?(value: HostTensor): EagerError | undefined;
}

/** One piece of a command's work for a device. It keeps its inputs and outputs alive until the device has answered. */
export class Step implements DeviceStep {
  /** What a read brought back. */
  value: HostTensor | undefined;
  dispatched = false;
  /** For a put, the read whose value it waits for. */
  source: Step | undefined;
  /** Whether it is a read for the caller, whose failure harms nothing else. */
  isLook: boolean;
  reservedBytes = 0;

  constructor(
    readonly task: Task,
    readonly device: Device,
    readonly work: Work,
    readonly inputs: readonly Handle[],
    readonly outputs: readonly Handle[],
    readonly observer?: StepObserver,
  ) {
    for (const handle of inputs) handle.pinForStep();
    for (const handle of outputs) handle.pinForStep();
    task.steps = appended(task.steps, this);
    task.unfinishedSteps++;
    this.isLook = work.kind === 'read';
  }

  /** Queues a read on one device, and a put of what it brings on another. */
  static transfer(task: Task, source: Handle, copy: Handle): void {
    const read = new Step(task, source.device, { kind: 'read' }, [source], []);
    read.isLook = false;
    const work = {
      kind: 'put' as const,
      get value() {
        return read.value!;
      },
    };
    new Step(task, copy.device, work, [], [copy]).source = read;
  }

  /** The error that this step must end in, because one of its inputs did. */
  get inputFailure(): EagerError | undefined {
    for (const { failure } of this.inputs) {
      if (failure) return this.isLook ? failure : failure.within('An input had already failed');
    }
    return undefined;
  }

  get isTimed(): boolean {
    return this.task.span !== undefined;
  }

  get quota(): Quota | undefined {
    return this.task.quota;
  }

  finish(outcome: Outcome): void {
    const { outputs, value, error } = outcome;
    const { task } = this;
    const { quota } = task;
    if (this.reservedBytes > 0) quota!.add(-this.reservedBytes);
    task.span?.finished(this, outcome);
    if (outputs) {
      for (let position = 0; position < outputs.length; position++) this.outputs[position]!.resolve(outputs[position]!);
      this.observer?.succeeded?.(this.outputs);
      if (quota && quota.room < 0 && !task.error) task.fail(quota.refusal(0)!, this);
    } else if (value) this.#keep(value);
    else if (!task.error) task.fail(this.#explain(error), this);
    this.letGo();
    task.unfinishedSteps--;
    task.onProgress?.();
  }

  letGo(): void {
    for (const handle of this.inputs) handle.unpinForStep();
    for (const handle of this.outputs) handle.unpinForStep();
  }

  #keep(value: HostTensor): void {
    const { task } = this;
    if (task.settled) return;
    const refusal = this.observer?.refuses?.(value);
    if (!refusal) this.value = value;
    else if (!task.error) task.fail(refusal, this);
  }

  #explain(error: EagerError | undefined): EagerError {
    if (error && !this.isLook) return (!this.task.isDelegated && this.observer?.explain?.(error)) || error;
    return this.inputFailure ?? error ?? new EagerError('ABORTED', 'Not run, because an earlier command failed.');
  }
}

export const emptyResult = (): Record<string, never> => ({});

/** One command, from its arrival to its outcome. */
export class Task {
  /** A malformed command has none. */
  part: Part | undefined;
  steps: readonly Step[] = none;
  unfinishedSteps = 0;
  /** Builds the result from what is known when it is called. */
  report: () => Result = emptyResult;
  result: Result | undefined;
  error: EagerError | undefined;
  settled = false;
  /** Whether its error is one that halts an asynchronous executor. A refusal or a failed read is not. */
  halts = false;
  /** Whether it has run although it has no step, so that its failure is no refusal. */
  hasRun = false;
  /** Whether its caller was answered before it was accepted. */
  promised = false;
  /** What that answer says of it. */
  pending: PendingResult | undefined;
  /** Whether it is run for another task, which puts errors into its own caller's terms. */
  isDelegated = false;
  /** Whether the caller wants something that exists only once the command has run. */
  waits = false;
  /** Whether anyone gets its result. Only the report of a command that `waits` may fail. */
  isHeard = true;
  /** Whether it computes or changes any value. One that does not still works on a halted executor. */
  computes = false;
  /** Its session's, if it takes memory on a device. */
  quota: Quota | undefined;
  /** How many bytes of values its result holds. */
  replyBytes = 0;
  /** Set while its session keeps a profile. */
  span: CommandSpan | undefined;
  onProgress: (() => void) | undefined;
  /** How many of its steps its executor has been given, once it has been enqueued at all. */
  enqueuedSteps: number | undefined;
  /** Set while its handler is waiting, and may add more steps. Called whenever there may be news for it. */
  wakeHandler: (() => void) | undefined;
  /** Whether it is first in its executor's queue, with every step so far done. */
  caughtUp = false;
  /** Checks that had to be put off until its steps have run. */
  checks: (() => void)[] | undefined;
  /** These two are its list's: whether the list's answer waits for it, and whether a synchronous executor is running it. */
  isAwaited = false;
  isRunning = false;
  #changes: readonly Change[] = none;
  #effects: Change[] | undefined;

  constructor(
    readonly index: number,
    /** The command as it came, valid or not. */
    readonly input: unknown,
    private readonly onSettled: (task: Task) => void,
  ) {}

  /** For bookkeeping, such as names, which an asynchronous executor makes final on acceptance. */
  record(change: Change): void {
    this.#changes = appended(this.#changes, change);
  }

  /** For an effect, which stands only if this command and everything before it succeed. */
  recordEffect(change: Change): void {
    (this.#effects ??= []).push(change);
  }

  fail(error: EagerError, step?: Step): void {
    this.error = error;
    // Later commands were accepted on the strength of its effects, and of its passing its checks.
    this.halts = step ? !step.isLook : Boolean(this.#effects ?? this.checks);
  }

  runChecks(): void {
    if (this.checks) for (const check of this.checks.splice(0)) check();
  }

  commitBookkeeping(): void {
    const changes = this.#changes;
    this.#changes = none;
    for (const change of changes) change.commit();
  }

  commit(): void {
    this.commitBookkeeping();
    if (this.#effects) for (const effect of this.#effects.splice(0)) effect.commit();
  }

  /** Takes back what the command did, and fails what it was to make. Later commands must be reverted first. */
  revert(error: EagerError): void {
    this.error = error;
    const { steps } = this;
    this.steps = none;
    const changes = [...this.#changes, ...(this.#effects?.splice(0) ?? [])];
    this.#changes = none;
    for (const change of changes.reverse()) change.undo();
    for (const step of steps) {
      for (const output of step.outputs) output.fail(error);
      if (!step.dispatched) step.letGo();
    }
  }

  settle(): void {
    this.settled = true;
    this.steps = none;
    this.report = emptyResult;
    this.span?.settled(this.error);
    this.wakeHandler?.();
    this.onSettled(this);
  }
}

export function aborted(failure: EagerError): EagerError {
  const cause = failure.code === 'ABORTED' ? (failure.cause ?? failure) : failure;
  return new EagerError('ABORTED', `Not run, because an earlier command failed. ${cause.message}`, { cause });
}
