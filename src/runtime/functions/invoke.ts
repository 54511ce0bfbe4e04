/** Calls a function: checks the operands, reads the captures, and makes its assignments. */
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import { formatDimensions } from '../../protocol/ports.js';
import { formatShape } from '../../protocol/tensor.js';
import type { Context } from '../commands/context.js';
import type { Given } from '../commands/given.js';
import type { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { nodesBehind } from '../onnx/graphs.js';
import { withLocks } from '../variables/update.js';
import { fits, type Variable } from '../variables/variable.js';
import { checkOutputSizes, dimensionsOf, mismatchOf } from './call-shapes.js';
import { Callee } from './callee.js';
import { isVariable, type Callable, type Capture, type VariableCapture } from './function.js';
import { notesOn } from './notes.js';
import { Trace } from './trace.js';

/** `label` is what errors call the function. It gives a promise only if it has to wait. */
export function invoke(
  callable: Callable,
  label: string,
  operands: readonly Given[],
  emitter: EagerEmitter,
): Handle[] | Promise<Handle[]> {
  const { context } = emitter;
  const { updates, outputs } = callable;
  if (updates.length === 0) return emitCall(callable, label, operands, emitter);

  const variables = updates.map((update) => variableOf(update, context));
  return withLocks(context, variables, async (assignAll) => {
    const results = await emitCall(callable, label, operands, emitter);
    const values = results.splice(outputs.length);
    for (const [position, value] of values.entries()) {
      context.checkShapes([value], label, () => checkUpdate(updates[position]!, value));
    }
    await assignAll(new Map(variables.map((variable, position) => [variable, values[position]!])));
    return results;
  });
}

function emitCall(
  callable: Callable,
  label: string,
  operands: readonly Given[],
  emitter: EagerEmitter,
): Handle[] | Promise<Handle[]> {
  const { context } = emitter;
  const blame = () => mismatchOf(callable, operands);
  const check = (): void => {
    const mismatch = blame();
    if (mismatch) throw mismatch;
  };
  check();
  checkOutputSizes(callable, operands, context.session.limits.tensorBytes);
  // An operand that is still pending is checked once the call has run, or has failed, perhaps because of it.
  if (operands.some((operand) => !dimensionsOf(operand))) context.checkLater(label, check);
  const callee = new Callee(callable.model, label, {
    inputNames: callable.inputs.map(({ name }) => name),
    resultCount: callable.outputs.length,
    draws: callable.draws,
    whyNot: (position) => whyNoGradient(callable, position),
    blame,
  });
  const inputs = [...operands, ...callable.captures.map((capture) => valueOf(capture, context))];
  return emitter.attempt(() => emitter.call(callee, inputs));
}

function variableOf({ resource, name }: VariableCapture, { trace }: Context): Variable {
  return trace?.standIn(resource, name) ?? resource;
}

export function valueOf(capture: Capture, context: Context): Handle {
  if (isVariable(capture)) return context.valueOf(variableOf(capture, context));
  const { device } = capture.resource;
  if (!(device instanceof Trace) || context.trace?.chain.includes(device)) return context.hold(capture.resource);
  const message = `It uses a tensor of the trace ${quote(device.functionName)}, and so works only inside that trace.`;
  throw new EagerError('FAILED_PRECONDITION', message);
}

function checkUpdate({ resource: { declared }, name }: VariableCapture, { shape }: Handle): void {
  if (!declared || fits(shape!, declared)) return;
  throw invalid(
    `It would give the variable ${quote(name)} the shape ${formatShape(shape!)}, which must have ${formatDimensions(declared)}.`,
  );
}

/** Eagerly, a variable's gradient sums over all its reads. A call has one, so it refuses where there were more. */
function whyNoGradient({ model, inputs, outputs, captures, updates }: Callable, position: number): string | undefined {
  const update = updates.find(({ resource }) => resource === captures[position - inputs.length]?.resource);
  if (!update) return undefined;
  const results = model.outputs.slice(0, outputs.length).map(({ name }) => name);
  const readsAssigned = nodesBehind(model.graph.node, results).some((node) => notesOn(node).barrier === 'assigned');
  return readsAssigned
    ? `It assigns to ${quote(update.name)} and reads a variable afterwards, so there is none for that.`
    : undefined;
}
