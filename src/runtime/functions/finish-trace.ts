import { invalid } from '../../protocol/errors.js';
import { Handle } from '../handle.js';
import { valuesRead } from '../onnx/graphs.js';
import type { Callable, Capture, VariableCapture } from './function.js';
import type { Named } from './graph-builder.js';
import type { Trace } from './trace.js';

/** The function that a trace has built, with only the captures that it needs. All its steps must have finished. */
export async function finishTrace(trace: Trace, results: readonly (readonly [string, Handle])[]): Promise<Callable> {
  const { builder, inputs } = trace;
  const standIns = [...trace.standIns.values()];
  const assigned = standIns.filter(({ isAssigned }) => isAssigned);
  if (results.length + assigned.length === 0) throw invalid('The function has no output, and assigns to no variable.');

  const outputs: Named[] = [];
  for (const [name, handle] of results) outputs.push([name, await trace.valueOf(handle)]);
  for (const standIn of assigned) outputs.push([`${standIn.name}.next`, await trace.valueOf(standIn.read())]);
  const values = outputs.map(([, value]) => value);
  const read = new Set([...values.map(({ name }) => name), ...builder.nodesBehind(values).flatMap(valuesRead)]);
  const isRead = (handle: Handle): boolean => read.has(trace.find(handle)!.name);

  const hidden: Named[] = [];
  const captures: Capture[] = [];
  const updates: VariableCapture[] = [];
  for (const resource of [...trace.captured].filter(isRead)) {
    hidden.push(['captured', trace.find(resource)!]);
    captures.push({ resource });
  }
  for (const { real: resource, name, input, isAssigned } of standIns) {
    if (isAssigned) updates.push({ resource, name });
    if (!isAssigned && !isRead(input)) continue;
    hidden.push([name, trace.find(input)!]);
    captures.push({ resource, name });
  }
  const draws = isRead(trace.key);
  if (draws) hidden.push(['key', trace.find(trace.key)!]);

  const inner = [...trace.namespace].flatMap(([name, resource]): Named[] => {
    const value = resource instanceof Handle && trace.find(resource);
    return value ? [[name, value]] : [];
  });
  const model = builder.finish(trace.functionName, [...inputs, ...hidden], outputs, inner);
  const declared = results.map(([name], position) => ({ ...model.outputs[position]!, name }));
  return {
    model,
    inputs: model.inputs.slice(0, inputs.length),
    outputs: declared,
    captures,
    updates,
    draws,
    sizesAreLinked: true,
  };
}
