/** The checks that an engine makes around an eager op, as far as a trace knows enough for them. */
import { widthOf, type Dtype } from '../../protocol/dtypes.js';
import { isConcrete, type Dimension } from '../../protocol/ports.js';
import { checkByteLength, elementCount } from '../../protocol/tensor.js';
import type { Node } from '../ops/graph.js';
import { guardAsFarAsKnown } from '../ops/partial-guards.js';
import type { Traced } from './traced.js';

/** `values` are the node's inputs, less those that are skipped. */
export function guardTraced(node: Node, values: readonly Traced[]): void {
  let next = 0;
  guardAsFarAsKnown(
    node,
    node.inputs.map((input) => (input ? values[next++] : undefined)),
  );
}

export function checkKnownSize(dtype: Dtype, shape: readonly Dimension[] | undefined, limit: number): void {
  if (!isConcrete(shape)) return;
  const elementBytes = dtype === 'string' ? 0 : widthOf(dtype);
  checkByteLength(dtype, shape, elementCount(shape) * elementBytes, limit);
}
