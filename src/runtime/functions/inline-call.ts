/** Adds a call of one function to the graph of another. */
import { attributesToProto, nodeProto } from '../onnx/protos.js';
import { int64Tensor } from '../ops/operands.js';
import type { GraphBuilder } from './graph-builder.js';
import { inlineModel } from './inline.js';
import type { Model } from './model.js';
import type { Traced } from './traced.js';

/**
 * A model relies on its inputs' fixed sizes, and a traced one on sizes of one name being equal. What only a call can
 * tell of that is checked then.
 */
export async function inlineCall(
  builder: GraphBuilder,
  model: Model,
  operands: readonly Traced[],
  device: string | undefined,
): Promise<Traced[]> {
  const inputs = [...operands];
  const firstWith = new Map<string, Measure>();
  for (const [position, { name, shape }] of model.inputs.entries()) {
    for (const [axis, size] of shape?.entries() ?? []) {
      const value = inputs[position]!;
      if (size === null || value.dimensions?.length !== shape!.length) continue;
      const wanted = typeof size === 'number' ? size : firstWith.get(size);
      if (wanted !== undefined) inputs[position] = await withSize(builder, name, { value, axis }, wanted);
      else if (model.isTraced) firstWith.set(size as string, { value, axis });
    }
  }
  return (await inlineModel(builder, model, inputs, { device })).outputs;
}

interface Measure {
  readonly value: Traced;
  readonly axis: number;
}

/** The same value, by way of a Split into one part, which fails unless that part has the size that it is given. */
async function withSize(
  builder: GraphBuilder,
  name: string,
  { value, axis }: Measure,
  wanted: Measure | number,
): Promise<Traced> {
  const size = typeof wanted === 'number' ? wanted : wanted.value.dimensions![wanted.axis]!;
  const own = value.dimensions![axis]!;
  if (size === own) return value;
  const add = async (op: string, inputs: Record<string, Traced>, attributes: Record<string, number>) => {
    const attribute = attributesToProto(op, attributes);
    const node = nodeProto(op, Object.keys(inputs), [`${name}.${op}`], { name: `size of ${name}`, attribute });
    return (await builder.add(node, new Map(Object.entries(inputs))))[0]!;
  };
  const sizes =
    typeof wanted === 'number'
      ? builder.constant(int64Tensor([wanted]))
      : await add('Shape', { like: wanted.value }, { start: wanted.axis, end: wanted.axis + 1 });
  const part = await add('Split', { value, sizes }, { axis });
  part.dimensions = value.dimensions!.with(axis, typeof own === 'number' ? own : size);
  return part;
}
