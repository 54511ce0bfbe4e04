import Denque from 'denque';
import type { EagerError } from '../protocol/errors.js';
import { newLane, type Device } from './devices/device.js';
import type { Trace } from './functions/trace.js';
import type { Handle } from './handle.js';
import { aborted, type Step, type Task } from './task.js';

export const defaultInFlightLimit = 4096;

/** Sends commands' steps to their devices without waiting for results, and settles the commands in order. */
export class Executor {
  static readonly noun = 'an executor';
  /** The failure that stopped an asynchronous executor, until it is cleared. */
  halt: EagerError | undefined;
  /** The innermost open trace, which its commands build. */
  trace: Trace | undefined;
  /** Called when commands have left the queue. */
  onRoom: (() => void) | undefined;

  readonly #lane = newLane();
  readonly #devices = new Set<Device>();
  #tasks = new Denque<Task>();
  /** Steps that are not yet sent, because the first of them needs a tensor that another executor or task is making. */
  readonly #held = new Denque<Step>();
  #awaitedStep: Step | undefined;
  #advancing = false;

  constructor(
    readonly async: boolean,
    readonly inFlightLimit: number,
    private readonly toPublicError: (error: unknown) => EagerError,
  ) {}

  get full(): boolean {
    return this.#tasks.length >= this.inFlightLimit;
  }

  /** A command whose handler has to wait is enqueued again each time that it has more steps. */
  enqueue(task: Task): void {
    if (task.enqueuedSteps === undefined) this.#tasks.push(task);
    task.onProgress = this.#advance;
    task.caughtUp = false;
    for (let position = task.enqueuedSteps ?? 0; position < task.steps.length; position++) {
      this.#held.push(task.steps[position]!);
    }
    task.enqueuedSteps = task.steps.length;
    this.#advance();
  }

  cancel(error: EagerError): void {
    // On an asynchronous executor, a command that neither computes nor waits was done when it was accepted.
    this.#drop(
      (task) => !this.async || task.computes || task.waits,
      () => error,
    );
    this.#advance();
  }

  /** Queued commands still finish after an executor's name is released. */
  release(): void {
    while (this.trace) this.trace.close();
  }

  forget(device: Device): void {
    this.#devices.delete(device);
  }

  readonly #advance = (): void => {
    if (this.#advancing) return;
    this.#advancing = true;
    const before = this.#tasks.length;
    do this.#dispatch();
    while (this.#settleFirst());
    this.#advancing = false;
    if (this.#tasks.length < before) this.onRoom?.();
  };

  #dispatch(): void {
    for (let step; (step = this.#held.peekFront()); this.#held.shift()) {
      if (step.task.settled) continue;
      if (step.task.error) return;
      const failure = step.inputFailure;
      if (failure) return step.task.fail(failure, step);
      if (step.source && !step.source.value) return;
      const awaited = this.#awaitedInput(step);
      if (awaited) {
        if (this.#awaitedStep !== step) awaited.whenSettled(this.#resume);
        this.#awaitedStep = step;
        return;
      }
      step.dispatched = true;
      this.#devices.add(step.device);
      step.task.span?.sent(step);
      step.device.submit(this.#lane, step);
      for (const output of step.outputs) output.dispatched(this.#lane);
    }
  }

  #awaitedInput({ inputs, device }: Step): Handle | undefined {
    for (const input of inputs) {
      if ((input.lane !== this.#lane || input.device !== device) && input.state === 'pending') return input;
    }
    return undefined;
  }

  /** Deferred, so that this executor never runs in the middle of another's bookkeeping. */
  readonly #resume = (): void => {
    this.#awaitedStep = undefined;
    queueMicrotask(this.#advance);
  };

  /** Returns whether the first command was finished. */
  #settleFirst(): boolean {
    const task = this.#tasks.peekFront();
    if (!task || (task.unfinishedSteps > 0 && !task.error)) return false;
    if (task.wakeHandler && !task.error) {
      task.caughtUp = true;
      task.wakeHandler();
      return false;
    }
    try {
      if (!task.error) {
        task.runChecks();
        if (task.isHeard || task.waits) task.result = task.report();
      }
    } catch (error) {
      task.fail(this.toPublicError(error));
    }

    const { error } = task;
    if (error && (task.halts || !this.async)) {
      if (this.async) this.halt = error;
      const consequence = aborted(error);
      this.#drop(
        (other) => other === task || !this.async || other.computes,
        (other) => (other === task ? error : consequence),
      );
      return true;
    }
    this.#tasks.shift();
    if (error) task.revert(error);
    else task.commit();
    task.settle();
    return true;
  }

  #drop(isDropped: (task: Task) => boolean, errorFor: (task: Task) => EagerError): void {
    const tasks = this.#tasks.toArray();
    const dropped = tasks.filter(isDropped);
    this.#tasks = new Denque(tasks.filter((task) => !isDropped(task)));
    const spareReads = this.#tasks.toArray().some(({ unfinishedSteps }) => unfinishedSteps > 0);
    for (const device of this.#devices) device.cancel(this.#lane, spareReads);
    for (const task of dropped.toReversed()) task.revert(errorFor(task));
    for (const task of dropped) task.settle();
    this.onRoom?.();
  }
}
