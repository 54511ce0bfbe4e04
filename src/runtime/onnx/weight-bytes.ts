/** Roughly how much memory the constants in a graph take. A number in a list counts as eight bytes. */
import type { GraphProto, TensorProto } from 'onnx-buf';
import { subgraphsOf } from './graphs.js';

export function weightBytesOf({ initializer, node }: GraphProto): number {
  const attributes = node.flatMap(({ attribute }) => attribute);
  const tensors = [...initializer, ...attributes.flatMap(({ t }) => t ?? [])];
  const lists = attributes.map(({ ints, floats }) => 8 * (ints.length + floats.length));
  const inner = node.flatMap(subgraphsOf).map(weightBytesOf);
  return [...tensors.map(tensorBytesOf), ...lists, ...inner].reduce((total, bytes) => total + bytes, 0);
}

export function tensorBytesOf(tensor: TensorProto): number {
  const { rawData, stringData, floatData, doubleData, int32Data, int64Data, uint64Data } = tensor;
  const numbers = floatData.length + doubleData.length + int32Data.length + int64Data.length + uint64Data.length;
  return stringData.reduce((total, { length }) => total + length, rawData.length + 8 * numbers);
}
