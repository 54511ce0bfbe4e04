/** The checks that an engine makes around an eager op, as far as a trace knows enough for them. */
import { dtypeOfOnnxNumber, widthOf, type Dtype } from '../../protocol/dtypes.js';
import { isConcrete, type Dimension } from '../../protocol/ports.js';
import { checkByteLength, elementCount, type HostTensor } from '../../protocol/tensor.js';
import type { Node } from '../ops/graph.js';
import { guardOperator } from '../ops/guards.js';
import type { Traced } from './traced.js';

class LeftToTheCall extends Error {}

function unknown(): never {
  throw new LeftToTheCall();
}

/** A symbolic size is NaN, which fails every comparison. A guard that reads anything else that is unknown is skipped. */
function asFarAsKnown({ constant, dimensions, elementType }: Traced): HostTensor {
  return (
    constant ?? {
      dtype: dtypeOfOnnxNumber(elementType)!,
      get shape() {
        return dimensions?.map((size) => (typeof size === 'number' ? size : NaN)) ?? unknown();
      },
      get data() {
        return unknown();
      },
    }
  );
}

/** `values` are the node's inputs, less those that are skipped. */
export function guardTraced(node: Node, values: readonly Traced[]): void {
  let next = 0;
  try {
    guardOperator(
      node,
      node.inputs.map((input) => (input ? asFarAsKnown(values[next++]!) : undefined)),
    );
  } catch (error) {
    if (!(error instanceof LeftToTheCall)) throw error;
  }
}

export function checkKnownSize(dtype: Dtype, shape: readonly Dimension[] | undefined, limit: number): void {
  if (!isConcrete(shape)) return;
  const elementBytes = dtype === 'string' ? 0 : widthOf(dtype);
  checkByteLength(dtype, shape, elementCount(shape) * elementBytes, limit);
}
