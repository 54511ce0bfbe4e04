/** Rewrites nodes from any opset to their operators' newest forms, so that nodes from everywhere can share a graph. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { Draft } from './draft.js';
import { allValueNames, namer } from './graphs.js';
import { changed, mapSubgraphs } from './messages.js';
import { oldForms } from './old-forms.js';
import type { Opsets } from './protos.js';

export function upgraded(graph: GraphProto, opsets: Opsets): GraphProto {
  const fresh = namer(allValueNames(graph));
  return changed(graph, { node: graph.node.flatMap((node) => upgradeNode(node, opsets, () => fresh(node.opType))) });
}

/**
 * Nodes that mean together what `node` means at `opsets`, or the node itself if nothing has changed since. They make
 * the same outputs, and `freshName` names the values in between. The node that stands for the original keeps its name.
 */
export function upgradeNode(node: NodeProto, opsets: Opsets, freshName: () => string): NodeProto[] {
  const current = mapSubgraphs(node, (body) => upgradeBody(body, opsets, freshName));
  const opset = opsets.get(node.domain) ?? Infinity;
  const form = oldForms.get(node.domain ? `${node.domain}.${node.opType}` : node.opType);
  if (!form || opset >= form.until) return [current];
  const draft = new Draft(current, opset, freshName);
  form.upgrade(draft);
  return draft.finish();
}

function upgradeBody(body: GraphProto, opsets: Opsets, freshName: () => string): GraphProto {
  const node = body.node.flatMap((inner) => upgradeNode(inner, opsets, freshName));
  return node.every((inner, position) => inner === body.node[position]) ? body : changed(body, { node });
}
