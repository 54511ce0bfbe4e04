/** Sends an op or a call where it belongs: to a custom device, or as a step, and then onto the tapes that it matters to. */
import { invalid, quote, type EagerError } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Tape } from '../autodiff/tape.js';
import type { Context } from '../commands/context.js';
import { taskOf } from '../devices/device-names.js';
import type { Computation, Device, Place } from '../devices/device.js';
import type { EagerEmitter } from '../emitter.js';
import type { Callee } from '../functions/callee.js';
import { callInSegments } from '../functions/segments.js';
import { Handle } from '../handle.js';
import { OpObserver } from '../op-observer.js';
import { label } from '../ops/operands.js';
import { resolveOperation } from '../ops/operation.js';
import { fittedTo, type Resolution } from '../ops/resolution.js';
import { predictShapes } from '../ops/shapes.js';
import {
  allReduce,
  identity,
  kernelSignature,
  parameterAt,
  signatureOf,
  stopGradient,
  type Signature,
} from '../ops/signatures.js';
import { Step } from '../task.js';
import { Unready } from '../unready.js';
import type { Composite } from './composite.js';
import { customFor, onDevice, plainFor } from './copies.js';
import { CustomDevice } from './custom-device.js';
import type { Target } from './placement.js';

type Operand = Handle | HostTensor;

const allReductions = ['sum', 'mean', 'prod', 'min', 'max'];

/** `names` are the operands', for errors. */
export function dispatchOp(
  emitter: EagerEmitter,
  resolution: Resolution,
  operands: readonly (Operand | null)[],
  names: readonly unknown[],
): (Handle | null)[] {
  const { signature, attributes } = resolution;
  const reduction = signature === allReduce ? ((attributes.reduction ?? 'sum') as string) : undefined;
  if (reduction !== undefined && !allReductions.includes(reduction)) {
    throw invalid(`"reduction" must be one of ${allReductions.join(', ')}, not ${quote(reduction)}.`);
  }
  const target = emitter.context.trace ?? emitter.context.session.placement.choose(emitter.target, operands);
  if (!areAllOn(operands, target)) admitOperands(emitter, operands, target, signature, names);
  if (target instanceof CustomDevice) return runOnCustom(emitter, resolution, operands, names, target);
  if (reduction && !emitter.isTracing) throw invalid(`It runs on a parallel device, and ${target.name} is none.`);
  return runOp(emitter, resolution, operands, names, target, reduction);
}

/** The usual case, in which nothing has to be admitted, unpacked, uploaded or copied. */
function areAllOn(operands: readonly (Operand | null)[], place: Place): operands is readonly Handle[] {
  for (const operand of operands) if (!(operand instanceof Handle) || operand.place !== place) return false;
  return true;
}

function admitOperands(
  emitter: EagerEmitter,
  operands: readonly (Operand | null)[],
  target: Target,
  signature: Signature,
  names: readonly unknown[],
): void {
  admit(emitter, operands, target, (position) => {
    const name = names[position];
    return `The ${label(signature, position)}${typeof name === 'string' ? ` (${quote(name)})` : ''}`;
  });
}

function runOnCustom(
  emitter: EagerEmitter,
  resolution: Resolution,
  operands: readonly (Operand | null)[],
  names: readonly unknown[],
  target: CustomDevice,
): (Handle | null)[] {
  const { signature, attributes, wanted } = resolution;
  emitter.context.session.placement.placed(signature.name, target);
  const outputs = target.execute(emitter, {
    kind: 'op',
    name: signature.name,
    attributes,
    inputs: operands.map((operand) => operand && copiedIn(emitter, operand, target)),
    outputCount: wanted.filter(Boolean).length,
    run: (beneath, inputs) =>
      dispatchOp(emitter.handedTo(beneath), resolution, inputs, names).filter((output) => output !== null),
  });
  return wanted.map((isWanted) => (isWanted ? outputs.shift()! : null));
}

function runOp(
  emitter: EagerEmitter,
  resolution: Resolution,
  given: readonly (Operand | null)[],
  names: readonly unknown[],
  target: Device,
  reduction: string | undefined,
): (Handle | null)[] {
  const { context, subject } = emitter;
  const { trace } = context;
  const operands = areAllOn(given, target) ? given : given.map((operand) => operand && plain(emitter, operand, target));
  const { signature: asked, attributes, wanted, graphs } = fittedTo(resolution, operands);
  const signature = kernelSignature(asked);
  const tapes = asked === stopGradient ? undefined : tapesFollowing(emitter, operands);
  const made = tapes ? outputsForRule(signature, wanted, operands.length) : wanted;
  const graph = (graphs[tapes ? 1 : 0] ??= resolveOperation(signature, operands, reduction ? {} : attributes, made));
  const work = { kind: 'run' as const, graph, notes: trace && { device: emitter.target?.name, allReduce: reduction } };
  // An Identity needs no kernel.
  const device = signature === identity ? target : ableDevice(emitter, target, work);
  if (emitter.isCallers || signature !== identity) placed(emitter, asked.name, device);

  const isInPlace = areAllOn(operands, device);
  const inputs = isInPlace ? operands : operands.map((operand) => operand && resident(emitter, operand, device));
  let fed = isInPlace ? operands : inputs.flatMap((input) => (input ? fedTo(context, input, device) : []));
  if (graph.nodes[0]!.key) {
    const key = emitter.randomKey ?? drawKey(emitter, attributes.seed as number | undefined);
    fed = [...fed, fedTo(context, resident(emitter, plain(emitter, key, target), device), device)];
  }
  const shapes = predictShapes(signature, graph, inputs);
  const results = graph.outputs.map(({ dtype }, position) =>
    context.hold(new Handle(dtype, device, shapes?.[position])),
  );
  const observer = new OpObserver(asked, inputs, names, subject, (shapes ?? trace) ? undefined : graph);
  new Step(context.task, device, work, fed, results, observer);

  if (asked === stopGradient) trace?.stopGradient(results[0]!, 'asked');
  let next = 0;
  const outputs = made.length === results.length ? results : made.map((isMade) => (isMade ? results[next++]! : null));
  if (!tapes) return [...outputs];
  for (const tape of tapes)
    tape.record({ signature: asked, attributes, inputs, outputs, target: trace ? emitter.target : device });
  return wanted.map((isWanted, position) => (isWanted ? outputs[position]! : null));
}

function tapesFollowing(emitter: EagerEmitter, operands: readonly unknown[]): Tape[] | undefined {
  let tapes: Tape[] | undefined;
  for (const tape of emitter.tapes) if (tape.follows(operands)) (tapes ??= []).push(tape);
  return tapes;
}

function fedTo(context: Context, input: Handle, device: Device): Handle {
  return context.trace ? input : onDevice(context, input, device);
}

export function dispatchCall(emitter: EagerEmitter, callee: Callee, operands: readonly Operand[]): Handle[] {
  const { context, subject } = emitter;
  const { trace } = context;
  const { model, label: name } = callee;
  const { inputNames = [], draws } = callee.options;
  const target = trace ?? context.session.placement.choose(emitter.target, operands);
  admit(emitter, operands, target, (position) =>
    // What a function has captured is not the caller's to copy, and nor is it known where a placed one needs its inputs.
    position < inputNames.length && !model.isPlaced ? `The input ${quote(inputNames[position])}` : undefined,
  );
  if (model.isPlaced && !trace) {
    const inputs = operands.map((operand) => emitter.on(target).resident(operand));
    return callInSegments(emitter, callee, draws ? [...inputs, keyOn(emitter, target)] : inputs, target);
  }
  if (target instanceof CustomDevice) {
    context.session.placement.placed(name, target);
    return target.execute(emitter, {
      kind: 'call',
      name,
      attributes: {},
      inputs: operands.map((operand) => copiedIn(emitter, operand, target)),
      outputCount: model.outputs.length,
      run: (beneath, inputs) => dispatchCall(emitter.handedTo(beneath), callee, inputs as Handle[]),
    });
  }

  const work = { kind: 'call' as const, model, notes: trace && { device: emitter.target?.name } };
  const device = ableDevice(emitter, target, work);
  placed(emitter, name, device);
  const inputs = operands.map((operand) => resident(emitter, plain(emitter, operand, target), device));
  if (draws) inputs.push(keyOn(emitter, device));
  const outputs = model.outputs.map(({ dtype }) => context.hold(new Handle(dtype, device)));
  for (const [position, output] of outputs.entries()) output.shape = model.certainShapes[position];
  const fed = inputs.map((input) => fedTo(context, input, device));
  new Step(context.task, device, work, fed, outputs, {
    explain: (error) => (subject === undefined ? callee.explain(error) : callee.explain(error).within(subject)),
  });
  const use = {
    callee,
    inputs,
    outputs: outputs.slice(0, callee.resultCount),
    target: trace ? emitter.target : device,
  };
  for (const tape of emitter.tapes) if (tape.follows(inputs)) tape.record(use);
  return [...outputs];
}

/** `describe` names the operand at a position, if the session's policy applies to it. */
function admit(
  { context, isCallers }: EagerEmitter,
  operands: readonly (Operand | null)[],
  target: Target,
  describe: (position: number) => string | undefined,
): void {
  if (!isCallers || context.trace) return;
  for (let position = 0; position < operands.length; position++) {
    const operand = operands[position];
    const subject = operand instanceof Handle && operand.place !== target && describe(position);
    if (subject) context.session.placement.admit(operand, target, subject);
  }
}

/** Why the device cannot run the work, if it cannot. It throws `Unready` while the device finds out. */
export function refusalOf(context: Context, device: Device, work: Computation): EagerError | undefined {
  const refusal = device.refusal?.(work);
  if (refusal instanceof Promise) throw new Unready(() => context.waitFor(refusal));
  return refusal;
}

/** The device itself, or under soft placement its task's CPU if the device cannot run the work. */
function ableDevice({ context, isCallers }: EagerEmitter, device: Device, work: Computation): Device {
  const refusal = refusalOf(context, device, work);
  if (!refusal) return device;
  const { placement } = context.session;
  if (isCallers && !placement.isSoft) throw refusal;
  return placement.cpuOf(taskOf(device));
}

function placed({ context }: EagerEmitter, name: string, device: Device): void {
  if (!context.trace) context.session.placement.placed(name, device);
}

function plain(emitter: EagerEmitter, operand: Operand, target: Device): Operand {
  return operand instanceof Handle && !emitter.isTracing ? plainFor(emitter, operand, target) : operand;
}

function resident({ context }: EagerEmitter, operand: Operand, device: Device): Handle {
  return operand instanceof Handle ? operand : context.upload(operand, device);
}

function copiedIn(emitter: EagerEmitter, operand: Operand, device: CustomDevice): Composite {
  return customFor(emitter, emitter.on(device).resident(operand), device);
}

/** What a random op or function draws from. In a trace, it follows from the key that each call is given. */
function drawKey(emitter: EagerEmitter, ownSeed?: number): Operand {
  const { session, trace } = emitter.context;
  const key = session.draws.nextKey(ownSeed);
  if (!trace || ownSeed !== undefined) return key;
  return emitter.apply(signatureOf('BitwiseXor'), [trace.key, key], {}, 1)[0]!;
}

/** A function's key. Each component of a custom device gets its own. */
function keyOn(emitter: EagerEmitter, target: Target): Handle {
  if (!(target instanceof CustomDevice)) return resident(emitter, drawKey(emitter), target);
  const run = (beneath: Target) => [keyOn(emitter, beneath)];
  return target.execute(emitter, {
    kind: 'call',
    name: 'a random key',
    attributes: {},
    inputs: [],
    outputCount: 1,
    run,
  })[0]!;
}

/** A rule sees the required outputs, which the kernel makes anyway, and Dropout's mask, whoever asked for them. */
function outputsForRule({ name, outputs }: Signature, wanted: readonly boolean[], inputCount: number): boolean[] {
  const made = wanted.map((isWanted, position) => isWanted || parameterAt(outputs, position)?.optional !== true);
  for (const [position, { optional }] of outputs.entries()) {
    if (!optional || (name === 'Dropout' && inputCount === 3)) made[position] = true;
  }
  return made;
}
