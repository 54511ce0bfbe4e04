/**
 * Makes a model's backward pass, by adding the model to a fresh trace and running the ordinary rules there. The result
 * takes the model's inputs and the cotangents, and computes again what it needs of the forward pass.
 */
import type { NodeProto } from 'onnx-buf';
import { BackwardPass, missing, type Seed } from '../autodiff/backward.js';
import { rules } from '../autodiff/rules/index.js';
import { Tape, type Differentiable } from '../autodiff/tape.js';
import type { Context } from '../commands/context.js';
import { EagerEmitter, handleOf } from '../emitter.js';
import type { Handle } from '../handle.js';
import { getOrInsert } from '../maps.js';
import { valuesRead } from '../onnx/graphs.js';
import { attributesFromProto } from '../onnx/protos.js';
import { allReduce, newestOf, parameterAt, versionsOf, type Signature } from '../ops/signatures.js';
import { isStructuralInput } from '../ops/traits.js';
import { Branches } from './branches.js';
import type { Named } from './graph-builder.js';
import { inlineModel, type Scope } from './inline.js';
import type { Derived, Model } from './model.js';
import { describeNode } from './node-errors.js';
import { notesOn } from './notes.js';
import { Renumbering } from './symbols.js';
import { Trace } from './trace.js';

export interface Derivative extends Derived {
  /** Which inputs the model has a gradient for, in the order of its outputs. With none, there is no model. */
  readonly gives: readonly boolean[];
}

export interface Request {
  readonly wanted: readonly boolean[];
  /** Which outputs have a cotangent. */
  readonly given: readonly boolean[];
  /** Gives zeros for a wanted input that has no gradient. */
  readonly complete?: boolean;
}

const structuralPositions = new WeakMap<Model, number[]>();

/** The result holds for inputs with these dimensions, and with these values where they are lists of axes or sizes. */
export async function derivativeOf(
  emitter: EagerEmitter,
  model: Model,
  inputs: readonly Handle[],
  request: Request,
): Promise<Derivative> {
  const { context } = emitter;
  for (const input of inputs) if (!input.dimensions) await context.untilReady(input);
  const positions = getOrInsert(structuralPositions, model, () => structuralInputs(model));
  const structural = positions.map((position) => inputs[position]!);
  for (const input of structural) {
    if (input.device instanceof Trace) await context.untilReady(input);
    else if (!input.constant) [input.constant] = await context.fetch([input]);
  }

  const symbols = new Renumbering();
  const dimensions = inputs.map((input) => symbols.apply(input.dimensions));
  const fixed = new Set(structural.filter(({ constant }) => constant));
  const key = JSON.stringify([
    'backward',
    request,
    dimensions,
    structural.map(({ constant }) => constant?.data.join()),
  ]);
  const known = model.findDerived<Derivative>(key);
  if (known) return known;

  const trace = new Trace('backward', context.session, context.executor);
  try {
    const fed = model.inputs.map(({ name, dtype }, position) => trace.input(name, dtype, dimensions[position]));
    const used = inputs.map((input, position) =>
      fixed.has(input) ? trace.handleFor(trace.builder.constant(input.constant!)) : fed[position]!,
    );
    return model.keepDerived(key, await differentiate(context.in(trace), emitter.subject, model, fed, used, request));
  } finally {
    trace.close();
  }
}

async function differentiate(
  context: Context,
  subject: string | undefined,
  model: Model,
  fed: readonly Handle[],
  inputs: readonly Handle[],
  { wanted, given, complete }: Request,
): Promise<Derivative> {
  const trace = context.trace!;
  const tape = new Tape(false);
  for (const [position, input] of inputs.entries()) if (wanted[position]) tape.watch(context.hold(input));
  const outputs = await context.waitFor(record(context, model, inputs, tape));

  const emitter = new EagerEmitter(context, { tapes: [], subject });
  const cotangents = outputs.flatMap((output, position) =>
    given[position] ? { output, handle: trace.input('cotangent', output.dtype, output.dimensions) } : [],
  );
  const seeds = cotangents.flatMap(({ output, handle }): Seed[] => {
    const target = tape.find(output);
    return target ? [{ target, cotangent: emitter.term(handle) }] : [];
  });
  const sources = inputs.map((input) => tape.find(input));
  const pass = new BackwardPass(
    tape,
    sources.filter((source) => source !== undefined),
    seeds.map(({ target }) => target),
  );
  const found = await pass.run(emitter, seeds);
  const gradients = await emitter.evaluate(() =>
    sources.map(
      (source) => source && (found.get(source) ?? (complete ? emitter.term(source.handle).filled(0) : undefined)),
    ),
  );
  await context.catchUp();

  const named = async (name: string, handle: Handle): Promise<Named> => [name, await trace.valueOf(handle)];
  const operands = [...fed, ...cotangents.map(({ handle }) => handle)];
  const taken = await Promise.all(
    operands.map((handle, position) => named(model.inputs[position]?.name ?? 'cotangent', handle)),
  );
  const results = await Promise.all(
    gradients.flatMap((gradient, position) =>
      gradient ? named(`${model.inputs[position]!.name}.gradient`, handleOf(gradient)) : [],
    ),
  );
  const backward = results.length > 0 ? trace.builder.finish('backward', taken, results) : undefined;
  return { model: backward, gives: gradients.map(Boolean) };
}

/** Adds the model to the trace, and each of its nodes to the tape as if it had been an op. */
async function record(context: Context, model: Model, inputs: readonly Handle[], tape: Tape): Promise<Handle[]> {
  const trace = context.trace!;
  const handles = new Map(model.inputs.map(({ name }, position) => [name, inputs[position]!]));
  const handleIn = (scope: Scope, name: string): Handle =>
    getOrInsert(handles, name, () => trace.handleFor(scope.get(name)!).claim());

  const visit = (node: NodeProto, scope: Scope): void => {
    const read = valuesRead(node).map((name) => handleIn(scope, name));
    const { barrier, device, allReduce: reduction } = notesOn(node);
    if (!tape.follows(read) || barrier) return;
    const target = context.target(device);
    const handlesOf = (names: readonly string[]) => names.map((name) => (name ? handleIn(scope, name) : null));
    const operands = handlesOf(node.input);
    const outputs = handlesOf(node.output);
    const signature = reduction ? allReduce : signatureWithRule(node);
    if (signature) {
      const count = operands.findLastIndex(Boolean) + 1;
      return tape.record({
        signature,
        attributes: reduction ? { reduction } : attributesFromProto(node),
        target,
        inputs: operands.slice(0, count),
        outputs,
      });
    }
    const callee = node.opType === 'If' ? new Branches(node, outputs) : withoutGradient(node);
    tape.record({ callee, inputs: read, outputs, target });
  };
  const values = inputs.map((input) => trace.find(input)!);
  const { scope } = await inlineModel(trace.builder, model, values, { visit });
  return model.outputs.map(({ name }) => handleIn(scope, name));
}

/** The newest form of a node's operator, if that has a rule. */
export function signatureWithRule({ opType, domain }: NodeProto): Signature | undefined {
  const signature = Object.hasOwn(rules, opType) ? newestOf(versionsOf(opType)) : undefined;
  return signature?.domain === domain ? signature : undefined;
}

function withoutGradient(node: NodeProto): Differentiable {
  return {
    inputsBehind: () => valuesRead(node).map(() => true),
    backward: () => Promise.reject(missing(`${node.opType} has no gradient, in ${describeNode(node)}.`)),
  };
}

/** The inputs whose values decide which ops a rule emits. */
function structuralInputs(model: Model): number[] {
  const names = new Set(
    model.graph.node.flatMap((node) => {
      const parameters = signatureWithRule(node)?.inputs ?? [];
      return node.input.filter((_, position) =>
        isStructuralInput(node.opType, parameterAt(parameters, position)?.name ?? ''),
      );
    }),
  );
  return model.inputs.flatMap(({ name }, position) => (names.has(name) ? position : []));
}
