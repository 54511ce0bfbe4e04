/** How errors refer to the nodes of a function. */
import type { NodeProto } from 'onnx-buf';
import { EagerError, quote } from '../../protocol/errors.js';
import { allNodes } from '../onnx/graphs.js';
import { notesOn } from './notes.js';

/** Says which node an engine's error is about. A node that the runtime has fused has a name that begins with a part's. */
export function atNode(nodes: readonly NodeProto[], error: EagerError): EagerError {
  const { code, message, subject, reason, retryable } = error;
  if (subject === undefined) return error;
  const candidates = allNodes(nodes).filter(({ name }) => name && subject.startsWith(name));
  const [node] = candidates.sort((first, second) => second.name.length - first.name.length);
  return new EagerError(code, `${node ? describeNode(node) : `the node ${quote(subject)}`}: ${message}`, {
    reason,
    retryable,
  });
}

export function describeNode(node: NodeProto): string {
  const { origin } = notesOn(node);
  return `the node ${quote(node.name)} (${node.opType}${origin ? `, made by ${origin.slice(0, 400)}` : ''})`;
}
