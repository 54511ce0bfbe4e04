/** What a command's handler may use. */
import type { Command, CommandType, Progress, Result } from '../../protocol/commands.js';
import { invalid, within, EagerError } from '../../protocol/errors.js';
import { maximumRank } from '../../protocol/limits.js';
import type { Operand } from '../../protocol/schemas.js';
import { decodeTensor } from '../../protocol/tensor-json.js';
import { byteLengthOf, checkByteLength, copyOf, type HostTensor } from '../../protocol/tensor.js';
import { isNonFinite } from '../../protocol/values.js';
import type { Tape } from '../autodiff/tape.js';
import type { Device } from '../devices/device.js';
import type { Executor } from '../executor.js';
import type { Trace } from '../functions/trace.js';
import { Handle } from '../handle.js';
import { Failure, type Names, type Resource } from '../names.js';
import { isBare, type Bare } from '../ops/operands.js';
import { packed, unevenComponents } from '../placement/composite.js';
import { CustomDevice } from '../placement/custom-device.js';
import type { Target } from '../placement/placement.js';
import type { Wait } from '../queues/blocking.js';
import type { Session } from '../session.js';
import { appended } from '../short-lists.js';
import { aborted, Step, type Task } from '../task.js';
import { Variable } from '../variables/variable.js';
import type { ListContext } from './list-context.js';
import { readable } from './reads.js';

export interface ListOptions {
  /** What `bytes` ranges in the commands point into. It is only lent, until the commands have settled. */
  payload?: Uint8Array | undefined;
  /** The length of the body or message that the list came in, payload and all. */
  receivedBytes?: number | undefined;
  /** How much of what was answered earlier the caller has yet to take. */
  unsentBytes?: () => number;
  /** Whether the transport can carry results in the `bytes` encoding. */
  binary?: boolean;
  /** Holds the answer until every command has finished, even on an asynchronous executor. */
  waitForAll?: boolean;
  /** Called now and then for a command that takes long. */
  onProgress?: (task: Task, progress: Progress) => void;
}

/** Builds a command's result. It is called when the steps have run, or sooner for a reply that does not wait. */
export type Report<Type extends CommandType = CommandType> = () => Result<Type>;

/**
 * Checks a command, binds its names and queues its steps. If it throws, that is all taken back. One that waits holds up
 * the rest of its list, and must do so only through its context.
 */
export type Handler<Type extends CommandType> = (
  command: Command<Type>,
  context: Context,
) => Report<Type> | Promise<Report<Type>>;
export type Handlers<Types extends CommandType> = { [Type in Types]: Handler<Type> };

/** One command's view of its session. */
export class Context {
  readonly session: Session;
  readonly names: Names;
  readonly tapes: Set<Tape>;

  constructor(
    readonly shared: ListContext,
    readonly task: Task,
    readonly executor: Executor,
    /** The failure that had halted the executor when the command's turn came. */
    readonly halt: EagerError | undefined,
    /** Where its ops go, when they are not to run. */
    readonly trace: Trace | undefined,
    private readonly held: { resources: readonly Resource[] },
  ) {
    this.session = shared.session;
    this.names = shared.namesIn(trace);
    this.tapes = trace?.tapes ?? shared.session.tapes;
  }

  /** The same command, as if it were in another trace or in none. */
  in(trace: Trace | undefined): Context {
    return trace === this.trace
      ? this
      : new Context(this.shared, this.task, this.executor, this.halt, trace, this.held);
  }

  /** The device that a command asks for, if it does. */
  target(name: string | null | undefined): Target | undefined {
    return name == null ? undefined : this.session.placement.find(name);
  }

  /** Where more of a tensor's kind belongs. A trace leaves that to the call. */
  targetOf({ place }: Pick<Handle, 'place'>): Target | undefined {
    return this.trace || place === packed ? undefined : (place as Target);
  }

  /** For what needs a device that holds tensors itself. */
  device(name: string | null | undefined): Device {
    const target = this.target(name) ?? this.session.placement.default;
    if (target instanceof CustomDevice)
      throw invalid(`It needs a CPU or a GPU, and ${target.name} is a custom device.`);
    return this.trace ?? target;
  }

  /** What a tape follows of a tensor. To a trace, each is one value. */
  componentsOf(handle: Handle): readonly Handle[] {
    return this.trace ? [handle] : handle.components;
  }

  tensor(name: string): Handle {
    const resource = this.names.find(name);
    if (resource instanceof Handle) return this.hold(resource);
    if (resource instanceof Failure) {
      if (!this.task.computes) throw resource.error;
      throw this.halt ? aborted(this.halt) : resource.error.within('An input had already failed');
    }
    return resource instanceof Variable ? this.valueOf(resource) : this.hold(this.names.get(name, Handle));
  }

  /** A variable stands for its value at this point, and every open tape watches that. */
  valueOf(variable: Variable): Handle {
    const value = this.hold(variable.read(this.task));
    for (const tape of this.tapes) {
      if (!tape.recording) continue;
      for (const [position, component] of this.componentsOf(value).entries()) {
        tape.watch(component, variable.identityOf(position));
      }
    }
    return value;
  }

  /** Keeps a tensor or a function within reach until the handler has returned. */
  hold<Held extends Resource & { claim(): unknown }>(resource: Held): Held {
    resource.claim();
    this.held.resources = appended(this.held.resources, resource);
    return resource;
  }

  end(): void {
    this.task.wakeHandler = undefined;
    for (const resource of this.held.resources) resource.release();
  }

  operand(operand: Operand): Handle | HostTensor | Bare {
    // JSON has no other way to write these as bare numbers. A tensor of that name goes first.
    if (isNonFinite(operand) && !this.names.find(operand)) return operand;
    if (typeof operand === 'string') return this.tensor(operand);
    return isBare(operand) ? operand : decodeTensor(operand, this.shared.options.payload);
  }

  /** Call before queuing anything that takes memory on a device. */
  compute(): void {
    this.task.quota = this.session.quota;
    this.task.computes = true;
  }

  /** The same, for a command that no function could repeat. */
  computeOutsideTraces(refusal: string): void {
    this.compute();
    if (this.trace) throw new EagerError('FAILED_PRECONDITION', refusal);
  }

  upload(value: HostTensor, device: Device): Handle {
    checkByteLength(value.dtype, value.shape, byteLengthOf(value), this.session.limits.tensorBytes);
    const handle = new Handle(value.dtype, device);
    handle.shape = value.shape;
    if (value.data.length <= 2 * maximumRank) handle.constant = copyOf(value);
    new Step(this.task, device, { kind: 'put', value }, [], [handle]);
    return this.hold(handle);
  }

  /**
   * Runs `check` now if these shapes are known, and otherwise once the command's steps, which use them, have run. What
   * is still not known then is in a trace, and is left to the call.
   */
  checkShapes(handles: readonly (Handle | undefined)[], subject: string, check: () => void): void {
    const areKnown = (): boolean => handles.every((handle) => !handle || handle.shape);
    if (areKnown()) return check();
    this.checkLater(subject, () => {
      if (areKnown()) return check();
      if (!this.trace) throw unevenComponents();
    });
  }

  /** Runs `check` once the command's steps have run. */
  checkLater(subject: string, check: () => void): void {
    (this.task.checks ??= []).push(() => {
      try {
        check();
      } catch (error) {
        throw within(subject, error);
      }
    });
  }

  /** Sends the steps so far, and waits. `subscribe` arranges for `ready` to be asked again when it may have changed. */
  async until(ready: () => boolean, subscribe?: (wake: () => void) => void): Promise<void> {
    const { task } = this;
    if (this.halt) throw aborted(this.halt);
    let resume: (() => void) | undefined;
    task.wakeHandler = () => resume?.();
    subscribe?.(task.wakeHandler);
    if (!task.settled) this.executor.enqueue(task);
    while (!task.settled && !ready()) await new Promise<void>((resolve) => (resume = resolve));
    if (task.error) throw task.error;
  }

  /** Waits for work that is no step, and stops waiting if the command is dropped. */
  async waitFor<Value>(work: Promise<Value>, wait: Wait = this.until.bind(this)): Promise<Value> {
    let isDone = false;
    const done = Promise.allSettled([work]).then(() => (isDone = true));
    await wait(
      () => isDone,
      (wake) => void done.then(wake),
    );
    return work;
  }

  /** Waits for a tensor to be computed, and throws if it was not. */
  async untilReady(handle: Handle): Promise<void> {
    await this.until(
      () => handle.state !== 'pending',
      (wake) => handle.whenSettled(wake),
    );
    if (handle.failure) throw handle.failure;
  }

  /** Waits for the operands that other executors are still making. */
  async untilOperandsReady(): Promise<void> {
    for (const held of this.held.resources) {
      if (held instanceof Handle && held.state === 'pending') await this.untilReady(held);
    }
  }

  /** Waits until everything before this command has succeeded, and so have its own steps so far. */
  async catchUp(): Promise<void> {
    await this.until(() => this.task.caughtUp);
    this.task.runChecks();
  }

  /** Brings values to the server, which implies catching up. */
  async fetch(handles: readonly Handle[]): Promise<HostTensor[]> {
    const steps = handles
      .map((handle) => readable(this, handle))
      .map((handle) => new Step(this.task, handle.device, { kind: 'read' }, [handle], []));
    await this.catchUp();
    const values = steps.map(({ value }) => value!);
    // The steps last as long as the command, which may fetch far more than the server should hold.
    for (const step of steps) step.value = undefined;
    return values;
  }
}
