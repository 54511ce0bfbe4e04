/**
 * PyTorch exports a split whose size is symbolic as a sequence, and takes the pieces out of that. Sequences have no
 * shapes and no gradients, so a trace takes each piece straight from the tensor.
 */
import { create } from '@bufbuild/protobuf';
import { GraphProtoSchema, type GraphProto, type NodeProto } from 'onnx-buf';
import { onnxTypeNumbers } from '../../protocol/dtypes.js';
import { attributesFromProto, attributesToProto, nodeProto, tensorToProto } from '../onnx/protos.js';
import type { Attributes } from '../ops/graph.js';
import { int64Tensor } from '../ops/operands.js';
import type { Scope } from './inline.js';

/** A graph that stands for a SequenceAt node, if that takes a known piece of what `splitting` made. */
export function pieceOf(splitting: NodeProto, taking: NodeProto, scope: Scope): GraphProto | undefined {
  const [whole, split] = splitting.input as [string, string?];
  const [piece] = taking.output as [string];
  const position = Number(scope.get(taking.input[1]!)?.constant?.data[0]);
  if (Number.isNaN(position)) return undefined;
  const { axis = 0, keepdims = 1 } = attributesFromProto(splitting) as { axis?: number; keepdims?: number };

  const graph = create(GraphProtoSchema);
  const freshName = (): string => `${piece} (${graph.node.length + graph.initializer.length})`;
  const constant = (value: number, shape = [1]): string => {
    const tensor = tensorToProto(int64Tensor([value], shape), freshName());
    graph.initializer.push(tensor);
    return tensor.name;
  };
  const add = (op: string, inputs: string[], attributes: Attributes = {}): string => {
    const attribute = attributesToProto(op, attributes);
    const output = freshName();
    graph.node.push(nodeProto(op, inputs, [output], { name: taking.name, attribute }));
    return output;
  };

  if (!split) add('Gather', [whole, constant(position, keepdims ? [1] : [])], { axis });
  else {
    const rank = scope.get(split)!.dimensions?.length;
    if (rank !== 1 && (rank !== 0 || position < 0)) return undefined;
    const sizes = add('Cast', [split], { to: onnxTypeNumbers.int64 });
    const size = rank === 0 ? sizes : add('Gather', [sizes, constant(position)]);
    const end =
      rank === 0
        ? add('Mul', [size, constant(position + 1)])
        : add('Gather', [add('CumSum', [sizes, constant(0, [])]), constant(position)]);
    add('Slice', [whole, add('Sub', [end, size]), end, constant(axis)]);
  }
  graph.node.at(-1)!.output = [piece];
  return graph;
}
