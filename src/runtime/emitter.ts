/** The one way to emit ops, eagerly or into a trace, for a caller's commands and for the server's formulas. */
import type { Dtype } from '../protocol/dtypes.js';
import type { HostTensor } from '../protocol/tensor.js';
import { elementsOf } from '../protocol/values.js';
import type { Tape } from './autodiff/tape.js';
import type { Context } from './commands/context.js';
import type { Eventually } from './eventually.js';
import type { Callee } from './functions/callee.js';
import { unknownInTrace } from './functions/symbols.js';
import { Handle, type Dimensions } from './handle.js';
import type { Bare } from './ops/operands.js';
import type { AskedOutputs } from './ops/outputs.js';
import { resolve, typedOperands } from './ops/resolution.js';
import { identity, signatureOf, type Signature } from './ops/signatures.js';
import { Term, type EmitOptions, type Emitter, type GivenAttributes } from './ops/term.js';
import { Composite, unevenComponents } from './placement/composite.js';
import { plainFor, transfer } from './placement/copies.js';
import { CustomDevice } from './placement/custom-device.js';
import { dispatchCall, dispatchOp } from './placement/dispatch.js';
import type { Target } from './placement/placement.js';
import { Unready } from './unready.js';

/** A tensor of which a formula may know the dtype and shape, but whose values were not kept. */
export class Shadow {
  readonly dtype: Dtype;

  constructor(readonly handle: Handle) {
    this.dtype = handle.dtype;
  }
}

export interface EmitterOptions {
  /** Where its ops go. By default that follows from their inputs. */
  target?: Target | undefined;
  /** Where ops are recorded, by default on the session's tapes. */
  tapes?: Iterable<Tape>;
  /** What the ops are part of, for their errors. */
  subject?: string | undefined;
  /** Whether they are the caller's own ops, which the session's rules of placement bind. Others go wherever they can. */
  isCallers?: boolean;
}

type Given = readonly (Handle | HostTensor | Bare | null)[];

const unnamed: readonly unknown[] = [];

export class EagerEmitter implements Emitter<Handle | Shadow> {
  target: Target | undefined;
  tapes: Iterable<Tape>;
  subject: string | undefined;
  readonly isCallers: boolean;
  /** Is told of each tensor whose values a formula asks for. */
  onValuesRead: ((handle: Handle) => void) | undefined;
  /** What a random op draws from, when that is not the session's next key. */
  randomKey: Handle | HostTensor | undefined;
  /** What the formula under way has emitted, so that running it again emits nothing twice. */
  #emitted: Handle[][] | undefined;
  #position = 0;
  /** A trace may learn more of a shape between two runs of a formula, and each run must take the same path. */
  #dimensionsTold: Map<Handle, Dimensions> | undefined;

  constructor(
    readonly context: Context,
    { target, tapes, subject, isCallers = false }: EmitterOptions = {},
  ) {
    this.target = target;
    this.tapes = tapes ?? context.tapes;
    this.subject = subject;
    this.isCallers = isCallers;
  }

  get isTracing(): boolean {
    return this.context.trace !== undefined;
  }

  /** One for work on another device that this one's work leads to. */
  on(target: Target | undefined, tapes = this.tapes): EagerEmitter {
    return new EagerEmitter(this.context, { target, tapes, subject: this.subject });
  }

  /** One for a share of this one's own work, which the same rules of placement bind. */
  handedTo(target: Target): EagerEmitter {
    const { context, tapes, subject, isCallers, randomKey } = this;
    return Object.assign(new EagerEmitter(context, { target, tapes, subject, isCallers }), { randomKey });
  }

  /** Returns a handle for each output that was asked for. `names` are the operands', for errors. */
  apply(
    signature: Signature,
    given: Given,
    givenAttributes: GivenAttributes,
    askedOutputs: AskedOutputs,
    names: readonly unknown[] = unnamed,
  ): (Handle | null)[] {
    const operands = typedOperands(signature, given);
    const resolution = resolve(signature, operands, givenAttributes, askedOutputs, this.context.shared.options.payload);
    return dispatchOp(this, resolution, operands, names);
  }

  /** Runs a whole model, as one step and one entry on the tapes unless its nodes sit on several devices. */
  call(callee: Callee, inputs: readonly (Handle | HostTensor)[]): Handle[] {
    return dispatchCall(this, callee, inputs);
  }

  resident(value: Handle | HostTensor): Handle {
    if (value instanceof Handle) return value;
    const { context, target = context.session.placement.default } = this;
    if (context.trace) return context.upload(value, context.trace);
    return target instanceof CustomDevice
      ? target.copyIn(this, context.upload(value, target.home))
      : context.upload(value, target);
  }

  /** A tensor of its own with these values, so that no tape takes it for the one that it came from. It costs no copy. */
  fresh(value: Handle | HostTensor): Handle {
    if (!(value instanceof Handle)) return this.resident(value);
    const { target } = this;
    if (target instanceof CustomDevice && value.place !== target && !this.isTracing) return this.copy(value);
    const alias = this.apply(identity, [value], {}, 1)[0]!;
    if (!(alias instanceof Composite) && !(value instanceof Composite)) alias.constant = value.constant;
    return alias;
  }

  /** The same, on this emitter's target. The tensor does not remember it, so releasing it frees its bytes. */
  copy(value: Handle): Handle {
    const { context } = this;
    const target = this.target!;
    if (context.trace || value.place === target) return this.fresh(value);
    if (target instanceof CustomDevice) {
      const part = value instanceof Composite && value.partOn(target);
      return part ? this.fresh(part) : target.copyIn(this, value);
    }
    const source = plainFor(this, value, target);
    if (source.device === target) return this.fresh(source);
    const copy = transfer(context, source, target);
    const use = { signature: identity, attributes: {}, inputs: [source], outputs: [copy], target: source.device };
    for (const tape of this.tapes) if (tape.follows([source])) tape.record(use);
    return copy;
  }

  /** The tensor itself, if it is where `like` is, and otherwise a copy there. */
  beside(value: Handle, like: Pick<Handle, 'place'>): Handle {
    const target = this.context.targetOf(like);
    return !target || value.place === target ? value : this.on(target).copy(value);
  }

  term(value: Handle | Shadow): Term {
    return new Term(this, value);
  }

  /** Runs a formula over terms, and waits only if it asks for a shape or for values that are not yet known. */
  async evaluate<Result>(formula: () => Result): Promise<Result> {
    return this.evaluateNow(formula);
  }

  /** The same, but it gives a promise only if it has to wait. */
  evaluateNow<Result>(formula: () => Result): Eventually<Result> {
    this.#emitted = undefined;
    this.#dimensionsTold = this.context.trace && new Map();
    return this.attempt(() => {
      this.#position = 0;
      return formula();
    });
  }

  /** Runs `action`, and again whenever it has had to wait. It gives a promise only then. */
  attempt<Result>(action: () => Result): Eventually<Result> {
    try {
      return action();
    } catch (thrown) {
      if (!(thrown instanceof Unready)) throw thrown;
      return thrown.wait().then(() => this.attempt(action));
    }
  }

  emit(
    op: string,
    operands: readonly (Given[number] | Shadow)[],
    attributes: GivenAttributes,
    options: EmitOptions,
  ): Handle[] {
    const isMeasuring = this.context.trace && (op === 'Shape' || op === 'Size');
    const given = operands.map((operand) => {
      if (!(operand instanceof Shadow)) return operand;
      if (isMeasuring) return operand.handle;
      throw new Error(`A rule gave ${op} a value that it does not keep.`);
    });
    const signature = signatureOf(op, options.opset);
    const emitted = (this.#emitted ??= []);
    const position = this.#position++;
    emitted[position] ??= this.apply(signature, given, attributes, options.outputs) as Handle[];
    return emitted[position];
  }

  constant(value: HostTensor): Handle {
    const emitted = (this.#emitted ??= []);
    const position = this.#position++;
    emitted[position] ??= [this.resident(value)];
    return emitted[position][0]!;
  }

  dimensionsOf(value: Handle | Shadow): Dimensions {
    const handle = handleOf(value);
    const dimensions = this.#dimensionsTold?.get(handle) ?? handle.dimensions;
    if (dimensions) {
      this.#dimensionsTold?.set(handle, dimensions);
      return dimensions;
    }
    if (handle.state !== 'ready') throw this.#untilReady(handle);
    throw handle instanceof Composite ? unevenComponents() : unknownInTrace('the rank of a tensor');
  }

  valuesOf(value: Handle | Shadow): number[] {
    if (value instanceof Shadow) throw new Error('A rule read a value that it does not keep.');
    this.onValuesRead?.(value);
    if (value.constant) return elementsOf(value.constant).map(Number);
    if (value.device.type !== 'TRACE')
      throw new Unready(async () => ([value.constant] = await this.context.fetch([value])));
    throw value.state === 'ready' ? unknownInTrace('the values of axes or sizes') : this.#untilReady(value);
  }

  sizesIn(value: Handle | Shadow): Dimensions | undefined {
    const { trace } = this.context;
    const handle = handleOf(value);
    if (handle.constant || handle.device.type !== 'TRACE') return this.valuesOf(value);
    if (handle.state !== 'ready') throw this.#untilReady(handle);
    return trace?.find(handle)?.sizes;
  }

  #untilReady(handle: Handle): Unready {
    return new Unready(() => this.context.untilReady(handle));
  }
}

export function handleOf(value: Handle | Shadow | Term): Handle {
  if (value instanceof Term) return handleOf(value.value as Handle | Shadow);
  return value instanceof Shadow ? value.handle : value;
}
