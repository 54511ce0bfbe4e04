import type { NodeProto } from 'onnx-buf';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Dimensions } from '../handle.js';

/** A tensor with no more elements than this may hold sizes or axes, so its values are followed while a graph is built. */
export const smallElements = 128;

/** A value in a graph that is being built. */
export interface Traced {
  readonly name: string;
  /** ONNX's number for its dtype, and 0 when it is no tensor. */
  readonly elementType: number;
  dimensions: Dimensions | undefined;
  /** Its values, if it is a small constant. */
  readonly constant?: HostTensor | undefined;
  /** Its values, if they are sizes of which some are symbols. */
  readonly sizes?: Dimensions | undefined;
  readonly producer?: { readonly node: NodeProto; readonly inputs: readonly Traced[] };
}

export type Facts = Pick<Traced, 'elementType' | 'dimensions' | 'constant' | 'sizes'>;
