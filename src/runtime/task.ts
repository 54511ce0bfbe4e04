import type { Result } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import type { HostTensor } from '../protocol/tensor.js';
import type { Device, DeviceStep, Outcome, Work } from './devices/device.js';
import type { Handle } from './handle.js';

/** Something that a command changed when it was accepted, before it was known to succeed. */
export interface Change {
  commit(): void;
  undo(): void;
}

/** One piece of a command's work for a device. It keeps its inputs and outputs alive until the device has answered. */
export class Step implements DeviceStep {
  /** What a read brought back. */
  value: HostTensor | undefined;
  dispatched = false;

  constructor(
    readonly task: Task,
    readonly device: Device,
    readonly work: Work,
    readonly inputs: readonly Handle[],
    readonly outputs: readonly Handle[],
    private readonly explain?: (error: EagerError) => EagerError,
  ) {
    for (const handle of inputs) handle.retain();
    for (const handle of outputs) handle.retain();
    task.steps.push(this);
    task.unfinishedSteps++;
  }

  /** The error that this step must end in, because one of its inputs did. */
  get inputFailure(): EagerError | undefined {
    for (const { failure } of this.inputs) {
      if (failure) return this.work.kind === 'read' ? failure : failure.within('An input had already failed');
    }
    return undefined;
  }

  finish({ outputs, value, error }: Outcome): void {
    const { task } = this;
    if (outputs) for (const [position, facts] of outputs.entries()) this.outputs[position]!.resolve(facts);
    else if (value) this.value = task.settled ? undefined : value;
    else if (!task.error) task.fail(error ? (this.explain?.(error) ?? error) : this.#whyDropped(), this);
    this.letGo();
    task.unfinishedSteps--;
    task.onProgress?.();
  }

  letGo(): void {
    for (const handle of this.inputs) handle.release();
    for (const handle of this.outputs) handle.release();
  }

  #whyDropped(): EagerError {
    return this.inputFailure ?? new EagerError('ABORTED', 'Not run, because an earlier command failed.');
  }
}

const emptyResult = (): Result => ({});

/** One command, from its arrival to its outcome. */
export class Task {
  steps: Step[] = [];
  unfinishedSteps = 0;
  /** Builds the result from what is known when it is called. */
  report: () => Result = emptyResult;
  result: Result | undefined;
  error: EagerError | undefined;
  settled = false;
  /** Whether its error is one that halts an asynchronous executor. A refusal or a failed read is not. */
  halts = false;
  /** Whether the caller wants something that exists only once the command has run. */
  waits = false;
  /** Whether it computes or changes any value. One that does not still works on a halted executor. */
  computes = false;
  /** How many bytes of values its result holds. */
  replyBytes = 0;
  onProgress: (() => void) | undefined;
  #changes: Change[] = [];

  constructor(
    readonly index: number,
    /** The command as it came, valid or not. */
    readonly input: unknown,
    private readonly onSettled: (task: Task) => void,
  ) {}

  record(change: Change): void {
    this.#changes.push(change);
  }

  fail(error: EagerError, step?: Step): void {
    this.error = error;
    this.halts = step !== undefined && step.work.kind !== 'read';
  }

  /** Makes the changes so far final, whatever becomes of the command. */
  commit(): void {
    for (const change of this.#changes) change.commit();
    this.#changes = [];
  }

  /** Takes back what the command did, and fails what it was to make. Later commands must be reverted first. */
  revert(error: EagerError): void {
    this.error = error;
    const { steps } = this;
    this.steps = [];
    for (const change of this.#changes.reverse()) change.undo();
    this.#changes = [];
    for (const step of steps) {
      for (const output of step.outputs) output.fail(error);
      if (!step.dispatched) step.letGo();
    }
  }

  settle(): void {
    this.settled = true;
    this.steps = [];
    this.report = emptyResult;
    this.onSettled(this);
  }
}

export function aborted(failure: EagerError): EagerError {
  const cause = failure.code === 'ABORTED' ? (failure.cause ?? failure) : failure;
  return new EagerError('ABORTED', `Not run, because an earlier command failed. ${cause.message}`, { cause });
}
