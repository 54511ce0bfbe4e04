import { LRUCache } from 'lru-cache';
import type { GraphProto, ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { EagerError, quote } from '../../protocol/errors.js';
import { isConcrete, type Port } from '../../protocol/ports.js';
import type { Shape } from '../../protocol/tensor.js';
import { allNodes, nodesBehind, subgraphsOf, valuesRead } from '../onnx/graphs.js';
import { encodeProto, portFromProto } from '../onnx/protos.js';
import { isPlaced, notesOn } from './notes.js';
import type { Segment } from './segments.js';

/** Something made from a model, such as its backward pass for certain shapes. */
export interface Derived {
  readonly model: Model | undefined;
}

const derivedKept = 16;

let modelCount = 0;

/** A pure graph that a device runs as one step. It is immutable, and engines cache what they compile of it. */
export class Model {
  readonly number = ++modelCount;
  readonly graph: GraphProto;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** The outputs' shapes that can be relied on before a run. */
  readonly certainShapes: readonly (Shape | undefined)[];
  readonly weightBytes: number;
  /** Whether some nodes have devices of their own. It is then run in segments, which are worked out once. */
  readonly isPlaced: boolean;
  segments: readonly Segment[] | undefined;
  /** Whatever has compiled it. */
  readonly caches = new Set<{ forget(model: Model): void }>();
  readonly #derived = new LRUCache<string, Derived>({ max: derivedKept, dispose: ({ model }) => model?.unload() });
  readonly #inputsBehind = new LRUCache<string, readonly boolean[]>({ max: derivedKept });

  /** A trace declares what it has inferred. What other models declare is not always true. */
  constructor(
    readonly proto: ModelProto,
    readonly isTraced: boolean,
  ) {
    this.graph = proto.graph!;
    this.inputs = this.graph.input.map((input) => portFromProto(input)!);
    this.outputs = this.graph.output.map((output) => portFromProto(output)!);
    this.certainShapes = this.outputs.map(({ shape }) => (isTraced && isConcrete(shape) ? shape : undefined));
    this.isPlaced = this.graph.node.some(isPlaced);
    this.weightBytes = weightBytesOf(this.graph);
  }

  encode(): Uint8Array {
    return encodeProto(this.proto);
  }

  /** The key says what kind of thing it is, and all that it depends on. */
  findDerived<Kind extends Derived>(key: string): Kind | undefined {
    return this.#derived.get(key) as Kind | undefined;
  }

  keepDerived<Kind extends Derived>(key: string, derived: Kind): Kind {
    this.#derived.set(key, derived);
    return derived;
  }

  inputsBehind(chosen: readonly boolean[]): readonly boolean[] {
    const key = chosen.join();
    let behind = this.#inputsBehind.get(key);
    if (behind) return behind;
    const outputs = this.outputs.filter((_, position) => chosen[position]).map(({ name }) => name);
    const read = new Set([...outputs, ...nodesBehind(this.graph.node, outputs).flatMap(valuesRead)]);
    this.#inputsBehind.set(key, (behind = this.inputs.map(({ name }) => read.has(name))));
    return behind;
  }

  /** Frees what engines hold of it. It can still be run. */
  unload(): void {
    for (const cache of [...this.caches]) cache.forget(this);
    this.#derived.clear();
    for (const { work } of this.segments ?? []) if (work instanceof Model) work.unload();
  }
}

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

function weightBytesOf({ initializer, node }: GraphProto): number {
  const attributes = node.flatMap(({ attribute }) => attribute);
  const tensors = [...initializer, ...attributes.flatMap(({ t }) => t ?? [])];
  const lists = attributes.map(({ ints, floats }) => 8 * (ints.length + floats.length));
  const inner = node.flatMap(subgraphsOf).map(weightBytesOf);
  return [...tensors.map(tensorBytesOf), ...lists, ...inner].reduce((total, bytes) => total + bytes, 0);
}

export function tensorBytesOf(tensor: TensorProto): number {
  const { rawData, stringData, floatData, doubleData, int32Data, int64Data, uint64Data } = tensor;
  const numbers = floatData.length + doubleData.length + int32Data.length + int64Data.length + uint64Data.length;
  return stringData.reduce((total, { length }) => total + length, rawData.length + 8 * numbers);
}
