/** Puts a graph's nodes in an order in which they can run, and names whatever makes that impossible. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { invalid, quote } from '../../protocol/errors.js';
import { valuesRead } from './graphs.js';
import { changed, mapSubgraphs } from './messages.js';

/** Nodes that are in order stay as they are. `isOutside` knows the values of the graphs around this one. */
export function inOrder(graph: GraphProto, isOutside: (name: string) => boolean = () => false): GraphProto {
  const makers = new Map<string, NodeProto | undefined>();
  const define = (name: string, maker?: NodeProto): void => {
    if (makers.has(name)) throw invalid(`The model defines the value ${quote(name)} twice.`);
    makers.set(name, maker);
  };
  for (const { name } of graph.initializer) define(name);
  const weights = new Set(makers.keys());
  for (const { name } of graph.input) if (!weights.has(name)) define(name);
  for (const node of graph.node) for (const name of node.output) if (name) define(name, node);

  const isDefined = (name: string): boolean => makers.has(name) || isOutside(name);
  for (const { name, input } of graph.node) {
    const missing = input.find((value) => value && !isDefined(value));
    if (missing) throw invalid(`The node ${quote(name)} reads the value ${quote(missing)}, which nothing defines.`);
  }
  const missing = graph.output.find(({ name }) => !isDefined(name));
  if (missing) throw invalid(`Nothing in the model defines the output ${quote(missing.name)}.`);

  const sorted = sort(graph.node, (node) => valuesRead(node).flatMap((name) => makers.get(name) ?? []));
  return changed(graph, { node: sorted.map((node) => mapSubgraphs(node, (body) => inOrder(body, isDefined))) });
}

/** Depth first, on a stack of its own, since a chain of nodes may be longer than the call stack. */
function sort(nodes: readonly NodeProto[], needsOf: (node: NodeProto) => NodeProto[]): NodeProto[] {
  const started = new Set<NodeProto>();
  const finished = new Set<NodeProto>();
  // At the bottom is the graph itself, which needs every node.
  const stack: { node?: NodeProto; needs: NodeProto[] }[] = [{ needs: nodes.toReversed() }];
  for (let top = stack.at(-1); top; top = stack.at(-1)) {
    const next = top.needs.pop();
    if (!next) {
      stack.pop();
      if (top.node) finished.add(top.node);
    } else if (!started.has(next)) {
      started.add(next);
      stack.push({ node: next, needs: needsOf(next).reverse() });
    } else if (!finished.has(next)) {
      throw invalid(`The model has a cycle: the node ${quote(next.name)} depends on its own output.`);
    }
  }
  return [...finished];
}
