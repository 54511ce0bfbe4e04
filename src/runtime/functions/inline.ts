/** Adds whole graphs to one that is being built. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { within } from '../../protocol/errors.js';
import { allValueNames, namer } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { attributeToProto, nodeProto, nodeToProto, opsetsOf, portFromProto, type Opsets } from '../onnx/protos.js';
import { upgradeNode } from '../onnx/upgrade.js';
import type { Graph } from '../ops/graph.js';
import { lower } from '../ops/lowering/lower.js';
import { guardTraced } from './checks.js';
import type { GraphBuilder } from './graph-builder.js';
import { describeNode, type Model } from './model.js';
import { noted, notesOn, type Notes } from './notes.js';
import { freshSymbol } from './symbols.js';
import { pieceOf } from './pieces.js';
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
  const rename = (name: string) =>
    !name || scope.has(name) ? name : (names.get(name) ?? names.set(name, fresh(op)).get(name)!);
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
    const [value, declared] = [scope.get(info.name)!, portFromProto(info)?.shape];
    // Some operators have no inference. Declared sizes are often a sample's, and no sizes may mean any rank.
    if (declared?.length) value.dimensions ??= declared.map(() => freshSymbol());
    return value;
  });
  return { outputs, scope };
}

/**
 * A model relies on its inputs' fixed sizes, and a traced one on sizes of one name being equal. What only a call can
 * tell of that is checked then.
 */
export async function inlineCall(
  builder: GraphBuilder,
  model: Model,
  operands: readonly Traced[],
  device: string | undefined,
): Promise<Traced[]> {
  const inputs = [...operands];
  const firstWith = new Map<string, Measure>();
  for (const [position, { name, shape }] of model.inputs.entries()) {
    for (const [axis, size] of shape?.entries() ?? []) {
      const value = inputs[position]!;
      if (size === null || value.dimensions?.length !== shape!.length) continue;
      const wanted = typeof size === 'number' ? size : firstWith.get(size);
      if (wanted !== undefined) inputs[position] = await withSize(builder, name, { value, axis }, wanted);
      else if (model.isTraced) firstWith.set(size as string, { value, axis });
    }
  }
  return (await inlineModel(builder, model, inputs, { device })).outputs;
}

interface Measure {
  readonly value: Traced;
  readonly axis: number;
}

/** The same value, by way of a Split into one part, which fails unless that part has the size that it is given. */
async function withSize(
  builder: GraphBuilder,
  name: string,
  { value, axis }: Measure,
  wanted: Measure | number,
): Promise<Traced> {
  const size = typeof wanted === 'number' ? wanted : wanted.value.dimensions![wanted.axis]!;
  if (size === value.dimensions![axis]) return value;
  const add = async (op: string, inputs: Record<string, Traced>, attributes: Record<string, number>) => {
    const attribute = Object.entries(attributes).map(([key, setting]) => attributeToProto(key, 'int', setting));
    const node = nodeProto(op, Object.keys(inputs), [`${name}.${op}`], { name: `size of ${name}`, attribute });
    return (await builder.add(node, new Map(Object.entries(inputs))))[0]!;
  };
  const sizes =
    typeof wanted === 'number'
      ? builder.constant({ dtype: 'int64', shape: [1], data: BigInt64Array.of(BigInt(wanted)) })
      : await add('Shape', { like: wanted.value }, { start: wanted.axis, end: wanted.axis + 1 });
  const part = await add('Split', { value, sizes }, { axis });
  part.dimensions = value.dimensions!.with(
    axis,
    typeof value.dimensions![axis] === 'number' ? value.dimensions![axis] : size,
  );
  return part;
}

export function upgraded(graph: GraphProto, opsets: Opsets): GraphProto {
  const fresh = namer(allValueNames(graph));
  return changed(graph, { node: graph.node.flatMap((node) => upgradeNode(node, opsets, () => fresh(node.opType))) });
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

export function branchOf({ attribute }: NodeProto, condition: boolean): GraphProto {
  return attribute.find(({ name }) => name === (condition ? 'then_branch' : 'else_branch'))!.g!;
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
