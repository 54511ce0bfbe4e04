/** Rewrites inputs that ONNX Runtime would get wrong, as others that mean the same. */
import { invalid } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Node } from './graph.js';
import { reductions } from './traits.js';

/** On an empty tensor a reduction ignores a negative axis, so there its axes are counted from the first. */
export function mend({ op, attributes }: Node, inputs: readonly HostTensor[]): readonly HostTensor[] {
  const [data, axes] = inputs;
  if (!data?.shape.includes(0) || !reductions.includes(op)) return inputs;
  if ((attributes.axes as number[] | undefined)?.some((axis) => axis < 0)) {
    throw invalid('At this opset, the axes of an empty tensor must be counted from the first.');
  }
  const rank = BigInt(data.shape.length);
  const counted = (axis: bigint): bigint => (axis < 0n && axis >= -rank ? axis + rank : axis);
  return axes ? [data, { ...axes, data: (axes.data as BigInt64Array).map(counted) }] : inputs;
}
