/**
 * Walks and rewrites ONNX graphs, whose sparse weights have been made dense. Messages are shared between models, so
 * nothing here changes one in place.
 */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { changed, mapSubgraphs } from './messages.js';

type Rename = (name: string) => string;

export function subgraphsOf({ attribute }: NodeProto): GraphProto[] {
  return attribute.flatMap(({ g, graphs }) => (g ? [g] : graphs));
}

/** One of an If node's two. */
export function branchOf({ attribute }: NodeProto, condition: boolean): GraphProto {
  return attribute.find(({ name }) => name === branchName(condition))!.g!;
}

export function branchName(condition: boolean): string {
  return condition ? 'then_branch' : 'else_branch';
}

/** With those of their subgraphs, at any depth. */
export function allNodes(nodes: readonly NodeProto[]): NodeProto[] {
  return nodes.flatMap((node) => [node, ...subgraphsOf(node).flatMap((graph) => allNodes(graph.node))]);
}

export function valuesDefined({ input, initializer, node }: GraphProto): Set<string> {
  const given = [...input, ...initializer].map(({ name }) => name);
  return new Set([...given, ...node.flatMap(({ output }) => output)].filter(Boolean));
}

/** Its inputs, and then what its subgraphs read from around it, each once. */
export function valuesRead(node: NodeProto): string[] {
  const outside = subgraphsOf(node).flatMap((graph) => {
    const defined = valuesDefined(graph);
    const read = [...graph.node.flatMap(valuesRead), ...graph.output.map(({ name }) => name)];
    return read.filter((name) => !defined.has(name));
  });
  return [...new Set([...node.input, ...outside])].filter(Boolean);
}

/** Every value is renamed, those that its subgraphs define too. */
export function renameValues(node: NodeProto, rename: Rename): NodeProto {
  const renamed = (names: readonly string[]) => names.map((name) => name && rename(name));
  const inside = mapSubgraphs(node, (graph) => renameGraph(graph, rename));
  return changed(inside, { input: renamed(node.input), output: renamed(node.output) });
}

export function renameGraph(graph: GraphProto, rename: Rename): GraphProto {
  const renamed = <Named extends { name: string }>(item: Named): Named =>
    changed(item, { name: rename(item.name) } as Partial<Named>);
  return changed(graph, {
    node: graph.node.map((node) => renameValues(node, rename)),
    input: graph.input.map(renamed),
    output: graph.output.map(renamed),
    valueInfo: graph.valueInfo.map(renamed),
    initializer: graph.initializer.map(renamed),
  });
}

/** Of nodes in topological order, those that the outputs need when some values are given. */
export function nodesBehind(
  nodes: readonly NodeProto[],
  outputs: Iterable<string>,
  given: ReadonlySet<string> = new Set(),
): NodeProto[] {
  const needed = new Set(outputs);
  const behind: NodeProto[] = [];
  for (const node of nodes.toReversed()) {
    if (!node.output.some((name) => needed.has(name) && !given.has(name))) continue;
    behind.push(node);
    for (const name of valuesRead(node)) needed.add(name);
  }
  return behind.reverse();
}

/** Without the nodes and constants that no output needs. */
export function pruned(graph: GraphProto): GraphProto {
  const outputs = graph.output.map(({ name }) => name);
  const inputs = new Set(graph.input.map(({ name }) => name));
  const node = nodesBehind(graph.node, outputs, inputs);
  const read = new Set([...outputs, ...node.flatMap(valuesRead)]);
  const isInner = (name: string): boolean => read.has(name) && !inputs.has(name);
  return changed(graph, {
    node,
    initializer: graph.initializer.filter(({ name }) => isInner(name)),
    valueInfo: graph.valueInfo.filter(({ name }) => isInner(name) && !outputs.includes(name)),
  });
}

/** Hands out names that differ from the taken ones and from each other. */
export function namer(taken: Iterable<string> = []): (wish: string) => string {
  const counts = new Map([...taken].map((name) => [name, 0]));
  return (wish) => {
    let name = wish;
    while (counts.has(name)) {
      const count = counts.get(wish)! + 1;
      counts.set(wish, count);
      name = `${wish}_${count}`;
    }
    counts.set(name, 0);
    return name;
  };
}

/** The names of its values, and of those in its subgraphs. */
export function allValueNames(graph: GraphProto): string[] {
  return [...valuesDefined(graph), ...graph.node.flatMap(subgraphsOf).flatMap(allValueNames)];
}
