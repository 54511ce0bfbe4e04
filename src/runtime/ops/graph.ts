import type { Dtype } from '../../protocol/dtypes.js';
import type { HostTensor } from '../../protocol/tensor.js';

export type AttributeValue = number | bigint | string | HostTensor | readonly (number | bigint | string)[];
export type Attributes = Readonly<Record<string, AttributeValue>>;

/** The dtype of each of a signature's type variables that a node uses. */
export type TypeBindings = Readonly<Record<string, Dtype>>;

export interface Value {
  readonly name: string;
  readonly dtype: Dtype;
}

/** One use of an operator, with ONNX's meaning at `opset`. null is an optional input or output that is skipped. */
export interface Node {
  readonly op: string;
  readonly opset: number;
  readonly attributes: Attributes;
  readonly types: TypeBindings;
  readonly inputs: readonly (Value | null)[];
  readonly outputs: readonly (Value | null)[];
  /** For a node that draws random numbers, the uint64 scalar that they follow from. */
  readonly key?: Value | undefined;
}

/** What a device runs. An eager op is a graph of one node. */
export interface Graph {
  readonly inputs: readonly Value[];
  readonly nodes: readonly Node[];
  readonly outputs: readonly Value[];
}
