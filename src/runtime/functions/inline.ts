/** Adds whole graphs to one that is being built. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { within } from '../../protocol/errors.js';
import { getOrInsert } from '../maps.js';
import { branchOf, namer } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { nodeProto, nodeToProto, opsetsOf, portFromProto } from '../onnx/protos.js';
import { upgraded, upgradeNode } from '../onnx/upgrade.js';
import type { Graph } from '../ops/graph.js';
import { lower } from '../ops/lowering/lower.js';
import { guardTraced } from './checks.js';
import type { GraphBuilder } from './graph-builder.js';
import type { Model } from './model.js';
import { describeNode } from './node-errors.js';
import { noted, notesOn, type Notes } from './notes.js';
import { pieceOf } from './pieces.js';
import { freshSymbol } from './symbols.js';
import type { Traced } from './traced.js';

/** What each name of the graph that is being added stands for. */
export type Scope = Map<string, Traced>;

export interface InlineHooks {
  /** For the nodes that have none of their own. */
  device?: string | undefined;
  /** Gives a node's outputs in place of the builder, if it will. */
  replace?(node: NodeProto, scope: Scope): Promise<readonly (Traced | undefined)[]> | undefined;
  /** Sees each node in its newest form, once its outputs are in scope. */
  visit?(node: NodeProto, scope: Scope): void;
}

/** Adds an eager op as the engine would run it. */
export async function inlineOperation(
  builder: GraphBuilder,
  graph: Graph,
  inputs: readonly Traced[],
  notes: Notes,
): Promise<Traced[]> {
  const scope: Scope = new Map(graph.inputs.map(({ name }, position) => [name, inputs[position]!]));
  const { op } = graph.nodes[0]!;
  guardTraced(graph.nodes[0]!, inputs);
  // The names in a lowered graph mean nothing to a reader, so each value is named after the op.
  const fresh = namer(scope.keys());
  const names = new Map<string, string>();
  const rename = (name: string) => (!name || scope.has(name) ? name : getOrInsert(names, name, () => fresh(op)));
  for (const node of lower(graph).nodes) {
    const { opType, input, output, domain, attribute } = nodeToProto(node);
    const proto = nodeProto(opType, input.map(rename), output.map(rename), { name: op, domain, attribute });
    for (const newest of upgradeNode(proto, new Map([[domain, node.opset]]), () => fresh(op))) {
      bind(scope, newest.output, await builder.add(noted(newest, notes), scope));
    }
  }
  return graph.outputs.map(({ name }) => scope.get(rename(name))!);
}

export async function inlineModel(
  builder: GraphBuilder,
  { proto, graph }: Model,
  inputs: readonly Traced[],
  hooks: InlineHooks = {},
): Promise<{ outputs: Traced[]; scope: Scope }> {
  const scope: Scope = new Map(graph.input.map(({ name }, position) => [name, inputs[position]!]));
  await addGraph(builder, upgraded(graph, opsetsOf(proto)), scope, hooks);
  const outputs = graph.output.map((info) => {
    const value = scope.get(info.name)!;
    const declared = portFromProto(info)?.shape;
    // Some operators have no inference. Declared sizes are often a sample's, and no sizes may mean any rank.
    if (declared?.length) value.dimensions ??= declared.map(() => freshSymbol());
    return value;
  });
  return { outputs, scope };
}

async function addGraph(builder: GraphBuilder, graph: GraphProto, scope: Scope, hooks: InlineHooks): Promise<void> {
  for (const weight of graph.initializer) scope.set(weight.name, builder.weight(weight, weight.name));
  const splits = new Map(
    graph.node.filter(({ opType }) => opType === 'SplitToSequence').map((node) => [node.output[0], node]),
  );
  for (const given of graph.node) {
    const node = hooks.device && !notesOn(given).device ? noted(given, { device: hooks.device }) : given;
    const splitting = node.opType === 'SequenceAt' && splits.get(node.input[0]);
    const piece = splitting && pieceOf(splitting, node, scope);
    if (piece) {
      await addGraph(builder, piece, scope, hooks);
      continue;
    }
    const branch = branchTaken(node, scope);
    if (branch) {
      await addGraph(builder, changed(branch, { node: [...branch.node, ...handOver(branch, node)] }), scope, hooks);
      continue;
    }
    try {
      bind(scope, node.output, await (hooks.replace?.(node, scope) ?? addNode(builder, node, scope)));
    } catch (error) {
      throw within(describeNode(node), error);
    }
    hooks.visit?.(node, scope);
  }
}

/** Range's kernel takes a list of one number for a scalar, and models rely on that, but inference refuses to know of it. */
async function addNode(builder: GraphBuilder, node: NodeProto, scope: Scope): Promise<readonly (Traced | undefined)[]> {
  if (node.opType !== 'Range') return builder.add(node, scope);
  const scalars: Scope = new Map();
  for (const name of node.input) {
    const value = scope.get(name)!;
    const squeeze = () => builder.add(nodeProto('Squeeze', [name], [`${name}.scalar`]), scope);
    scalars.set(name, value.dimensions?.join() === '1' ? (await squeeze())[0]! : value);
  }
  return builder.add(node, scalars);
}

/** Exporters branch on shapes, and the other branch is often invalid for the shapes at hand. */
function branchTaken(node: NodeProto, scope: Scope): GraphProto | undefined {
  const condition = node.opType === 'If' && node.domain === '' ? scope.get(node.input[0]!)!.constant : undefined;
  return condition?.data.length === 1 ? branchOf(node, Boolean(condition.data[0])) : undefined;
}

function handOver(branch: GraphProto, { output }: NodeProto): NodeProto[] {
  return output.flatMap((name, position) =>
    name ? nodeProto('Identity', [branch.output[position]!.name], [name]) : [],
  );
}

function bind(scope: Scope, names: readonly string[], values: readonly (Traced | undefined)[]): void {
  for (const [position, value] of values.entries()) if (value) scope.set(names[position]!, value);
}
