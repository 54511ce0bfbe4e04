/** Makes the model of one If, Loop or Scan node whose bodies are other models. */
import { AttributeProto_AttributeType as AttributeType, type GraphProto, type NodeProto } from 'onnx-buf';
import type { Dtype } from '../../protocol/dtypes.js';
import type { Port } from '../../protocol/ports.js';
import { renameGraph } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { opsetsFor } from '../onnx/opsets.js';
import { modelOf, nodeProto, opsetsOf, portToProto, tensorToProto } from '../onnx/protos.js';
import { upgraded } from '../onnx/upgrade.js';
import { Model } from './model.js';

/**
 * A model as a subgraph. Each input that has a name in `outer` reads that value of the graph around it. Its own values
 * get the prefix, since a name may be defined only once in a graph and all its subgraphs.
 */
export function asBody({ proto, graph }: Model, prefix: string, outer: readonly (string | undefined)[]): GraphProto {
  const bound = new Map(
    graph.input.flatMap(({ name }, position) => (outer[position] ? [[name, outer[position]]] : [])),
  );
  const unbound = changed(upgraded(graph, opsetsOf(proto)), {
    input: graph.input.filter(({ name }) => !bound.has(name)),
    valueInfo: [],
  });
  const body = renameGraph(unbound, (name) => bound.get(name) ?? `${prefix}/${name}`);
  // A subgraph must make its outputs itself, and each once.
  const output = body.output.map((info, position) => changed(info, { name: `${prefix}:${position}` }));
  const copies = output.map(({ name }, position) => nodeProto('Identity', [body.output[position]!.name], [name]));
  return changed(body, { node: [...body.node, ...copies], output });
}

export function graphAttribute(name: string, g: GraphProto) {
  return { name, type: AttributeType.GRAPH, g };
}

/** The node's last outputs are the model's, one for each of `results`. */
export function modelAround(node: NodeProto, inputs: readonly Port[], results: readonly Dtype[]): Model {
  const names = node.output.slice(-results.length);
  const output = results.map((dtype, position) => portToProto({ name: names[position]!, dtype }));
  const graph = { name: node.opType, node: [node], input: inputs.map(portToProto), output };
  return new Model(modelOf(graph, opsetsFor([node])), false);
}

/** Such as result0, result1 and result2. */
export const numbered = (stem: string, count: number): string[] =>
  Array.from({ length: count }, (_, position) => `${stem}${position}`);

/** Knuth's multiplier for 64-bit linear congruential generators. */
const keyMultiplier = 6364136223846793005n;

/** Makes `key` a state of a loop's body, so that each iteration draws other numbers. */
export function carryingKey(body: GraphProto, key: string, inputAt: number, outputAt: number): GraphProto {
  const [factor, next] = [`${key}.factor`, `${key}.next`];
  const state = (name: string) => portToProto({ name, dtype: 'uint64', shape: [] });
  const multiplier = tensorToProto({ dtype: 'uint64', shape: [], data: BigUint64Array.of(keyMultiplier) }, factor);
  return changed(body, {
    input: body.input.toSpliced(inputAt, 0, state(key)),
    initializer: [...body.initializer, multiplier],
    node: [...body.node, nodeProto('Mul', [key, factor], [next])],
    output: body.output.toSpliced(outputAt, 0, state(next)),
  });
}
