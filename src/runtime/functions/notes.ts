/** What a trace notes on a node, in ONNX's metadata. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { changed } from '../onnx/messages.js';

export type Barrier = 'asked' | 'assigned';

export interface Notes {
  /** The command that made it. */
  readonly origin?: string | undefined;
  /** The full name of the device that it must run on. */
  readonly device?: string | undefined;
  /** On an Identity: no gradient passes it. */
  readonly barrier?: Barrier | undefined;
  /** On an Identity: it stands for an AllReduce with this reduction. */
  readonly allReduce?: string | undefined;
}

const keys = {
  origin: 'eagerd.origin',
  device: 'eagerd.device',
  barrier: 'eagerd.stop_gradient',
  allReduce: 'eagerd.all_reduce',
} satisfies Record<keyof Notes, string>;
const fields = new Map(Object.entries(keys).map(([field, key]) => [key, field]));

export function notesOn({ metadataProps }: NodeProto): Notes {
  const notes: Record<string, string> = {};
  for (const { key, value } of metadataProps) if (fields.has(key)) notes[fields.get(key)!] = value;
  return notes;
}

/** A note that is given as undefined is taken off. */
export function noted(node: NodeProto, notes: Notes): NodeProto {
  let { metadataProps } = node;
  for (const [field, value] of Object.entries(notes) as [keyof Notes, string | undefined][]) {
    const key = keys[field];
    metadataProps = metadataProps.filter((entry) => entry.key !== key);
    if (value !== undefined) metadataProps.push({ $typeName: 'onnx.StringStringEntryProto', key, value });
  }
  return changed(node, { metadataProps });
}

/** Whether it cannot simply be run with the rest of its graph. */
export function isPlaced(node: NodeProto): boolean {
  const { device, allReduce } = notesOn(node);
  return device !== undefined || allReduce !== undefined;
}

/** Devices belong to a session, so a model that enters or leaves one has none. */
export function unplaced(graph: GraphProto): GraphProto {
  if (!graph.node.some(isPlaced)) return graph;
  return changed(graph, { node: graph.node.map((node) => noted(node, { device: undefined, allReduce: undefined })) });
}
