/** Encodes a lowered graph as an ONNX model. */
import type { HostTensor } from '../../protocol/tensor.js';
import { encodeProto, modelOf, nodeToProto, portToProto, tensorToProto } from '../onnx/protos.js';
import type { Graph } from '../ops/graph.js';
import { defaultOpset, versionsOf } from '../ops/signatures.js';

/** What a model declares of an input: its dimensions (null for any size), its very values, or only its dtype. */
export type Declaration = readonly (number | null)[] | HostTensor | undefined;

export function encodeModel({ inputs, nodes, outputs }: Graph, declarations: readonly Declaration[]): Uint8Array {
  const opsets = new Map([['', defaultOpset]]);
  for (const { op, opset } of nodes) opsets.set(domainOf(op), Math.min(opset, opsets.get(domainOf(op)) ?? Infinity));

  const declared = inputs.map((input, position) => ({ input, declaration: declarations[position] }));
  const graph = {
    name: 'eagerd',
    node: nodes.map(nodeToProto),
    input: declared.flatMap(({ input, declaration }) =>
      isTensor(declaration) ? [] : portToProto({ ...input, shape: declaration }),
    ),
    initializer: declared.flatMap(({ input, declaration }) =>
      isTensor(declaration) ? tensorToProto(declaration, input.name) : [],
    ),
    output: outputs.map(portToProto),
  };
  return encodeProto(modelOf(graph, opsets));
}

function isTensor(declaration: Declaration): declaration is HostTensor {
  return declaration !== undefined && 'data' in declaration;
}

function domainOf(op: string): string {
  return versionsOf(op)[0]!.domain;
}
