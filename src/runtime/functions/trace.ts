/** A device that runs nothing: the steps that it is given become the nodes of a graph. */
import { randomUUID } from 'node:crypto';
import { dtypeOfOnnxNumber, isFloat, onnxTypeNumbers, type Dtype } from '../../protocol/dtypes.js';
import { quote, type EagerError } from '../../protocol/errors.js';
import { isConcrete } from '../../protocol/ports.js';
import { copyOf } from '../../protocol/tensor.js';
import type { Tape } from '../autodiff/tape.js';
import type { Device, Incarnation, Outcome } from '../devices/device.js';
import type { Executor } from '../executor.js';
import { Handle, type Dimensions } from '../handle.js';
import type { Namespace } from '../names.js';
import { guardStrings } from '../ops/guards.js';
import type { Session } from '../session.js';
import type { Step, Task } from '../task.js';
import type { Variable } from '../variables/variable.js';
import { checkKnownSize } from './checks.js';
import { GraphBuilder, type Named } from './graph-builder.js';
import { inlineCall } from './inline-call.js';
import { inlineOperation } from './inline.js';
import type { Barrier } from './notes.js';
import { StandIn } from './stand-in.js';
import { withSymbols } from './symbols.js';
import type { Traced } from './traced.js';

export class Trace implements Device {
  readonly name: string;
  readonly type = 'TRACE';
  readonly incarnation: Incarnation = { id: randomUUID(), tensors: 0, bytes: 0 };
  readonly builder: GraphBuilder;
  readonly namespace: Namespace = new Map();
  readonly tapes = new Set<Tape>();
  /** The function's declared inputs. */
  readonly inputs: Named[] = [];
  /** Tensors from outside, each of which is a further input. */
  readonly captured = new Set<Handle>();
  /** By their variables' identities. */
  readonly standIns = new Map<object, StandIn>();
  /** The input that random numbers follow from. */
  readonly key: Handle;
  /** Whether its function may take a name that is in use. */
  replaces = false;
  closed = false;

  readonly #values = new WeakMap<Handle, Traced>();
  readonly #barriers = new WeakMap<Handle, Barrier>();
  #queue = Promise.resolve();
  /** Counts cancellations. A step is dropped if there was one since it came, or a failure and none since. */
  #round = 0;
  #failedRound = -1;

  constructor(
    readonly functionName: string,
    private readonly session: Session,
    private readonly executor: Executor,
    readonly parent?: Trace,
  ) {
    this.name = session.devices[0].name;
    this.builder = new GraphBuilder(session.devices[0]);
    this.key = this.input('key', 'uint64', []);
  }

  /** Itself, and then the traces around it. */
  get chain(): Trace[] {
    return [this, ...(this.parent?.chain ?? [])];
  }

  input(name: string, dtype: Dtype, dimensions: Dimensions | undefined): Handle {
    return this.handleFor(this.builder.input(name, onnxTypeNumbers[dtype], dimensions));
  }

  /** A value that no session could hold passes for a float, so that a tape follows it. */
  handleFor(value: Traced): Handle {
    const handle = new Handle(dtypeOfOnnxNumber(value.elementType) ?? 'float32', this);
    handle.dispatched();
    handle.resolve(this.#assign(handle, value));
    return handle;
  }

  standIn(variable: Variable, name: string): StandIn {
    const real = variable instanceof StandIn ? variable.real : variable;
    let standIn = this.standIns.get(real.identity);
    if (!standIn) {
      standIn = new StandIn(real.claim(), name, this.input(name, real.dtype, withSymbols(real.declared)), this);
      this.standIns.set(real.identity, standIn);
    }
    return standIn;
  }

  stopGradient(handle: Handle, kind: Barrier): void {
    if (isFloat(handle.dtype)) this.#barriers.set(handle, kind);
  }

  /** What a tensor that is ready stands for. One from outside is captured. */
  async valueOf(handle: Handle): Promise<Traced> {
    this.#capture(handle);
    const value = this.#values.get(handle)!;
    // A gradient is told its shape, which inference may not have found.
    value.dimensions = isConcrete(value.dimensions) ? value.dimensions : (handle.dimensions ?? value.dimensions);
    const barrier = this.#barriers.get(handle);
    return barrier ? this.builder.barrier(value, barrier) : value;
  }

  /** Without barriers or capturing, for a value that is only to be named. */
  find(handle: Handle): Traced | undefined {
    return this.#values.get(handle);
  }

  submit(_lane: number, step: Step): void {
    for (const input of step.inputs) this.#capture(input);
    const round = this.#round;
    this.#queue = this.#queue.then(async () => {
      const isDropped = round !== this.#round || round === this.#failedRound;
      step.finish(isDropped ? {} : await this.#add(step).catch((error: unknown) => this.#fail(round, error)));
    });
  }

  cancel(): void {
    this.#round++;
  }

  free(): void {}

  /** The traces inside it end too. Steps that are under way still finish. */
  close(): void {
    if (this.closed) return;
    while (this.executor.trace?.chain.includes(this) && this.executor.trace !== this) this.executor.trace.close();
    if (this.executor.trace === this) this.executor.trace = this.parent;
    this.closed = true;
    this.executor.forget(this);
    const standIns = [...this.standIns.values()];
    for (const resource of [...this.namespace.values(), ...this.captured, ...standIns.map(({ real }) => real)])
      resource.release();
    this.namespace.clear();
  }

  #capture(handle: Handle): void {
    if (handle.device === this || this.#values.has(handle)) return;
    // Sizes and axes must be constants to be of use. A float stays an input, so that it can have a gradient.
    if (handle.constant && !isFloat(handle.dtype)) {
      this.#values.set(handle, this.builder.constant(handle.constant));
      return;
    }
    this.#values.set(handle, this.builder.input('captured', onnxTypeNumbers[handle.dtype], handle.dimensions));
    if (!this.closed) this.captured.add(handle.claim());
  }

  async #add({ work, inputs, outputs, task }: Step): Promise<Outcome> {
    const values: Traced[] = [];
    for (const input of inputs) values.push(await this.valueOf(input));
    const made = (results: readonly Traced[]): Outcome => ({
      outputs: outputs.map((handle, position) => this.#assign(handle, results[position]!)),
    });
    switch (work.kind) {
      case 'put':
        guardStrings([work.value]);
        return made([this.builder.constant(copyOf(work.value))]);
      case 'run':
        return made(await inlineOperation(this.builder, work.graph, values, { ...work.notes, origin: originOf(task) }));
      case 'call':
        return made(await inlineCall(this.builder, work.model, values, work.notes?.device));
      default:
        // Whatever needs a tensor's values refuses one in a trace before it queues a step.
        throw new Error(`A trace was given a ${work.kind} step.`);
    }
  }

  #assign(handle: Handle, value: Traced): { shape: Handle['shape']; byteLength: number } {
    const { dimensions, constant } = value;
    checkKnownSize(handle.dtype, dimensions, this.session.limits.tensorBytes);
    this.#values.set(handle, value);
    handle.constant ??= constant;
    if (isConcrete(dimensions)) return { shape: dimensions, byteLength: 0 };
    handle.symbolic ??= dimensions;
    return { shape: handle.shape, byteLength: 0 };
  }

  #fail(round: number, error: unknown): { error: EagerError } {
    this.#failedRound = round;
    return { error: this.session.toPublicError(error) };
  }
}

/** How a node's errors refer to the command that made it. */
function originOf({ index, input }: Task): string {
  const { type, id, name, outputs } = input as { type: string; id?: unknown; name?: unknown; outputs?: unknown };
  const named: unknown = Array.isArray(outputs) ? outputs.find(Boolean) : name;
  const details = [`index ${index}`, id != null && `id ${quote(id)}`, named && `for ${quote(named)}`];
  return `the ${type} command with ${details.filter(Boolean).join(', ')}`;
}
