import { LRUCache } from 'lru-cache';
import type { GraphProto, ModelProto } from 'onnx-buf';
import { isConcrete, type Port } from '../../protocol/ports.js';
import type { Shape } from '../../protocol/tensor.js';
import { getOrInsert } from '../maps.js';
import { nodesBehind, valuesRead } from '../onnx/graphs.js';
import { encodeProto, portFromProto } from '../onnx/protos.js';
import { weightBytesOf } from '../onnx/weight-bytes.js';
import { isPlaced } from './notes.js';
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

  /** Which inputs the chosen outputs are computed from. */
  inputsBehind(chosen: readonly boolean[]): readonly boolean[] {
    return getOrInsert(this.#inputsBehind, chosen.join(), () => {
      const outputs = this.outputs.filter((_, position) => chosen[position]).map(({ name }) => name);
      const read = new Set([...outputs, ...nodesBehind(this.graph.node, outputs).flatMap(valuesRead)]);
      return this.inputs.map(({ name }) => read.has(name));
    });
  }

  /** Frees what engines hold of it. It can still be run. */
  unload(): void {
    for (const cache of [...this.caches]) cache.forget(this);
    this.#derived.clear();
    for (const { work } of this.segments ?? []) if (work instanceof Model) work.unload();
  }
}
