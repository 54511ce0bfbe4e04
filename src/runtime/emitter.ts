/** Emits a command's ops eagerly: each becomes a step, and an entry on the tapes that it matters to. */
import type { Dtype } from '../protocol/dtypes.js';
import type { EagerError } from '../protocol/errors.js';
import type { HostTensor } from '../protocol/tensor.js';
import { elementsOf } from '../protocol/values.js';
import type { Tape } from './autodiff/tape.js';
import type { Context } from './commands/context.js';
import type { Device } from './devices/device.js';
import type { Callee } from './functions/callee.js';
import { unknownInTrace } from './functions/symbols.js';
import { Handle, type Dimensions } from './handle.js';
import { readAttributes } from './ops/attributes.js';
import { explainFailure } from './ops/explain.js';
import { matchOperands, type Bare } from './ops/operands.js';
import { resolveOperation } from './ops/operation.js';
import { wantedOutputs, withPartCount, type AskedOutputs } from './ops/outputs.js';
import { predictShapes, rememberShapes } from './ops/shapes.js';
import { kernelSignature, parameterAt, signatureOf, stopGradient, type Signature } from './ops/signatures.js';
import { Term, type EmitOptions, type Emitter, type GivenAttributes } from './ops/term.js';
import { Step } from './task.js';

/** A tensor of which a formula may know the dtype and shape, but whose values were not kept. */
export class Shadow {
  readonly dtype: Dtype;

  constructor(readonly handle: Handle) {
    this.dtype = handle.dtype;
  }
}

/** Thrown through a formula that needs what only the engine can tell. */
class NotYetKnown extends Error {
  constructor(
    readonly handle: Handle,
    readonly needsValues: boolean,
  ) {
    super();
  }
}

export interface EmitterOptions {
  device?: Device;
  /** Where ops are recorded, by default on the session's tapes. */
  tapes?: Iterable<Tape>;
  /** What the ops are part of, for their errors. */
  subject?: string;
}

type Given = readonly (Handle | HostTensor | Bare | null)[];

export class EagerEmitter implements Emitter<Handle | Shadow> {
  tapes: Iterable<Tape>;
  subject: string | undefined;
  readonly #device: Device;
  /** What the formula under way has emitted, so that running it again emits nothing twice. */
  #emitted: Handle[][] = [];
  #position = 0;
  /** A trace may learn more of a shape between two runs of a formula, and each run must take the same path. */
  #dimensionsTold: Map<Handle, Dimensions> | undefined;

  constructor(
    readonly context: Context,
    { device, tapes, subject }: EmitterOptions = {},
  ) {
    this.#device = device ?? context.device(undefined);
    this.tapes = tapes ?? context.tapes;
    this.subject = subject;
  }

  get isTracing(): boolean {
    return this.context.trace !== undefined;
  }

  /** Returns a handle for each output that was asked for. `names` are the operands', for errors. */
  apply(
    asked: Signature,
    given: Given,
    givenAttributes: GivenAttributes,
    askedOutputs: AskedOutputs,
    names: readonly unknown[] = [],
  ): (Handle | null)[] {
    const { context, subject } = this;
    const signature = kernelSignature(asked);
    const operands = matchOperands(signature, given);
    const read = readAttributes(signature, givenAttributes, context.shared.options.payload);
    const wanted = wantedOutputs(signature, askedOutputs, operands, read);
    const attributes = withPartCount(signature, read, operands, wanted.length);

    const tapes: Tape[] = [];
    for (const tape of asked === stopGradient ? [] : this.tapes) if (tape.follows(operands)) tapes.push(tape);
    const made = tapes.length > 0 ? outputsForRule(signature, wanted, operands.length) : wanted;
    const graph = resolveOperation(signature, operands, attributes, made);

    const inputs = operands.map((operand) => operand && this.resident(operand));
    const fed = inputs.filter((input) => input !== null);
    if (graph.nodes[0]!.key) fed.push(this.drawKey(attributes.seed as number | undefined));
    const results = graph.outputs.map(({ dtype }) => context.hold(new Handle(dtype, this.#device)));
    const shapes = predictShapes(signature, graph, inputs);
    if (shapes) for (const [position, result] of results.entries()) result.shape = shapes[position];

    new Step(context.task, this.#device, { kind: 'run', graph }, fed, results, {
      explain(error) {
        const explained = explainFailure(asked, inputs, names, error);
        return subject === undefined ? explained : explained.within(subject);
      },
      succeeded: () => void (shapes ?? context.trace ?? rememberShapes(signature, graph, inputs, results)),
    });
    if (asked === stopGradient) context.trace?.stopGradient(results[0]!, 'asked');
    let next = 0;
    const outputs = made.map((isMade) => (isMade ? results[next++]! : null));
    for (const tape of tapes) tape.record({ signature, attributes, inputs, outputs });
    return made === wanted ? outputs : wanted.map((isWanted, position) => (isWanted ? outputs[position]! : null));
  }

  /** Runs a whole model as one step, and as one entry on the tapes. `explain` words its failure. */
  call(callee: Callee, inputs: readonly Handle[], explain = (error: EagerError) => callee.explain(error)): Handle[] {
    const { context, subject } = this;
    const { model } = callee;
    const outputs = model.outputs.map(({ dtype }) => context.hold(new Handle(dtype, this.#device)));
    for (const [position, output] of outputs.entries()) output.shape = model.certainShapes[position];
    new Step(context.task, this.#device, { kind: 'call', model }, inputs, outputs, {
      explain: (error) => (subject === undefined ? explain(error) : explain(error).within(subject)),
    });
    const results = outputs.slice(0, callee.resultCount);
    for (const tape of this.tapes) if (tape.follows(inputs)) tape.record({ callee, inputs, outputs: results });
    return [...outputs];
  }

  /** What a random op or function draws from. In a trace, it follows from the key that each call is given. */
  drawKey(ownSeed?: number): Handle {
    const { session, trace } = this.context;
    const key = session.draws.nextKey(ownSeed);
    if (!trace || ownSeed !== undefined) return this.resident(key);
    return this.apply(signatureOf('BitwiseXor'), [trace.key, key], {}, 1)[0]!;
  }

  resident(value: Handle | HostTensor): Handle {
    return value instanceof Handle ? value : this.context.upload(value, this.#device);
  }

  /** A tensor of its own with these values, so that no tape takes it for the one that it came from. It costs no copy. */
  fresh(value: Handle | HostTensor): Handle {
    if (!(value instanceof Handle)) return this.resident(value);
    const alias = this.apply(signatureOf('Identity'), [value], {}, 1)[0]!;
    alias.constant = value.constant;
    return alias;
  }

  term(value: Handle | Shadow): Term {
    return new Term(this, value);
  }

  /** Runs a formula over terms, and waits only if it asks for a shape or for values that are not yet known. */
  async evaluate<Result>(formula: () => Result): Promise<Result> {
    this.#emitted = [];
    this.#dimensionsTold = this.context.trace && new Map();
    for (;;) {
      this.#position = 0;
      try {
        return formula();
      } catch (thrown) {
        if (!(thrown instanceof NotYetKnown)) throw thrown;
        await this.#learn(thrown);
      }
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
    return (this.#emitted[this.#position++] ??= this.apply(signature, given, attributes, options.outputs) as Handle[]);
  }

  constant(value: HostTensor): Handle {
    return (this.#emitted[this.#position++] ??= [this.resident(value)])[0]!;
  }

  dimensionsOf(value: Handle | Shadow): Dimensions {
    const handle = handleOf(value);
    const dimensions = this.#dimensionsTold?.get(handle) ?? handle.dimensions;
    if (!dimensions)
      throw handle.state === 'ready' ? unknownInTrace('the rank of a tensor') : new NotYetKnown(handle, false);
    this.#dimensionsTold?.set(handle, dimensions);
    return dimensions;
  }

  valuesOf(value: Handle | Shadow): number[] {
    if (value instanceof Shadow) throw new Error('A rule read a value that it does not keep.');
    if (value.constant) return elementsOf(value.constant).map(Number);
    if (value.device.type !== 'TRACE') throw new NotYetKnown(value, true);
    throw value.state === 'ready' ? unknownInTrace('the values of axes or sizes') : new NotYetKnown(value, false);
  }

  sizesIn(value: Handle | Shadow): Dimensions | undefined {
    const { trace } = this.context;
    const handle = handleOf(value);
    if (handle.constant || handle.device.type !== 'TRACE') return this.valuesOf(value);
    if (handle.state !== 'ready') throw new NotYetKnown(handle, false);
    return trace?.find(handle)?.sizes;
  }

  async #learn({ handle, needsValues }: NotYetKnown): Promise<void> {
    if (needsValues) return void ([handle.constant] = await this.context.fetch([handle]));
    await this.context.untilReady(handle);
  }
}

export function handleOf(value: Handle | Shadow | Term): Handle {
  if (value instanceof Term) return handleOf(value.value as Handle | Shadow);
  return value instanceof Shadow ? value.handle : value;
}

/** A rule sees the required outputs, which the kernel makes anyway, and Dropout's mask, whoever asked for them. */
function outputsForRule({ name, outputs }: Signature, wanted: readonly boolean[], inputCount: number): boolean[] {
  const made = wanted.map((isWanted, position) => isWanted || parameterAt(outputs, position)?.optional !== true);
  for (const [position, { optional }] of outputs.entries()) {
    if (!optional || (name === 'Dropout' && inputCount === 3)) made[position] = true;
  }
  return made;
}
