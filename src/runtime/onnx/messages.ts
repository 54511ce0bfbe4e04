/** Changed copies of ONNX's messages. */
import type { GraphProto, NodeProto } from 'onnx-buf';

/** A field that was never set reads its default from the message's prototype, which a spread would lose. */
export function changed<Message extends object>(message: Message, fields: Partial<Message>): Message {
  return Object.assign(Object.create(Object.getPrototypeOf(message) as object) as Message, message, fields);
}

/** The node itself, if each of its subgraphs comes back as it was. */
export function mapSubgraphs(node: NodeProto, map: (graph: GraphProto) => GraphProto): NodeProto {
  const attribute = node.attribute.map((proto) => {
    if (proto.graphs.length > 0) return changed(proto, { graphs: proto.graphs.map((graph) => map(graph)) });
    const g = proto.g && map(proto.g);
    return g && g !== proto.g ? changed(proto, { g }) : proto;
  });
  return attribute.every((proto, position) => proto === node.attribute[position]) ? node : changed(node, { attribute });
}
