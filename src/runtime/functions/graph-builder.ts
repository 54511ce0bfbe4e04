/** Builds a graph node by node, knowing each value's type and shape. It merges equal nodes, and folds small constants. */
import { createHash } from 'node:crypto';
import { setImmediate } from 'node:timers/promises';
import { create, toBinary } from '@bufbuild/protobuf';
import { GraphProtoSchema, NodeProtoSchema, type NodeProto, type TensorProto } from 'onnx-buf';
import { onnxTypeNumbers } from '../../protocol/dtypes.js';
import { exhausted } from '../../protocol/errors.js';
import { maximumTraceNodes, maximumWeightBytes } from '../../protocol/limits.js';
import type { Port } from '../../protocol/ports.js';
import { elementCount, type HostTensor } from '../../protocol/tensor.js';
import type { Device } from '../devices/device.js';
import type { Dimensions } from '../handle.js';
import { getOrInsert } from '../maps.js';
import {
  allNodes,
  namer,
  nodesBehind,
  pruned,
  renameGraph,
  renameValues,
  subgraphsOf,
  valuesRead,
} from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { opsetsFor } from '../onnx/opsets.js';
import { attributesFromProto, modelOf, nodeProto, tensorFromProto, tensorInfo, tensorToProto } from '../onnx/protos.js';
import { tensorBytesOf } from '../onnx/weight-bytes.js';
import { addMended } from './mends.js';
import { Model } from './model.js';
import { isPlaced, noted, notesOn, type Barrier, type Notes } from './notes.js';
import { probe } from './probe.js';
import { publicShape, withSymbols } from './symbols.js';
import { smallElements, type Facts, type Traced } from './traced.js';

export type Named = readonly [name: string, value: Traced];

/** Inference is mostly answered from a cache, and other callers get a turn after this many nodes. */
const nodesInTurn = 256;

export class GraphBuilder {
  readonly freshName = namer();
  readonly #freshNodeName = namer();
  readonly #nodes: NodeProto[] = [];
  readonly #values: Traced[] = [];
  readonly #weights: TensorProto[] = [];
  /** By what decides them: a hash, or the very bytes of a large weight. */
  readonly #known = new Map<unknown, readonly (Traced | undefined)[]>();
  #weightBytes = 0;
  /** Of all that it was given, with their subgraphs, even if they were then merged or folded. */
  #nodeCount = 0;
  #added = 0;

  /** The device's engine does the inferring. */
  constructor(private readonly device: Device) {}

  input(wish: string, elementType: number, dimensions: Dimensions | undefined): Traced {
    return { name: this.freshName(wish), elementType, dimensions };
  }

  inputLike({ name, dtype, shape }: Port): Traced {
    return this.input(name, onnxTypeNumbers[dtype], withSymbols(shape));
  }

  constant(value: HostTensor): Traced {
    return this.weight(tensorToProto(value, ''), 'constant');
  }

  weight(tensor: TensorProto, wish: string): Traced {
    const dimensions = tensor.dims.map(Number);
    const constant = elementCount(dimensions) <= smallElements ? tensorFromProto(tensor) : undefined;
    const storage = tensor.rawData.length > 0 ? tensor.rawData : tensor;
    const key = constant ? `${constant.dtype} ${dimensions.join()} ${contentOf(constant)}` : storage;
    const known = this.#known.get(key);
    if (known) return known[0]!;
    this.#weightBytes += tensorBytesOf(tensor);
    if (this.#weightBytes > maximumWeightBytes) {
      throw exhausted(`A function's constants may take ${maximumWeightBytes} bytes.`);
    }
    const value = { name: this.freshName(wish), elementType: tensor.dataType, dimensions, constant };
    this.#weights.push(changed(tensor, { name: value.name }));
    this.#known.set(key, [value]);
    return value;
  }

  /** The same value, as one that a gradient takes for a constant. */
  async barrier(value: Traced, kind: Barrier): Promise<Traced> {
    const node = noted(nodeProto('Identity', ['value'], [value.name]), { ...placeOf(value), barrier: kind });
    return (await this.add(node, new Map([['value', value]])))[0]!;
  }

  /** Takes a node in its newest form, and what the names that it reads stand for. Its outputs' names are only wishes. */
  async add(node: NodeProto, scope: ReadonlyMap<string, Traced>): Promise<readonly (Traced | undefined)[]> {
    this.#nodeCount += allNodes([node]).length;
    if (this.#nodeCount > maximumTraceNodes) {
      throw exhausted(`A function may have ${maximumTraceNodes} nodes, with those of the functions that it calls.`);
    }
    if (++this.#added % nodesInTurn === 0) await setImmediate();
    const read = new Map(valuesRead(node).map((name) => [name, scope.get(name)!]));
    const inputs = [...new Set(read.values())];
    if (changesNothing(node, inputs[0])) return inputs;
    const tensor = node.opType === 'Constant' ? node.attribute[0]?.t : undefined;
    if (tensor) return [this.weight(tensor, node.output[0]!)];

    const operands = node.input.map((name) => read.get(name));
    const mended = addMended(this, node, operands);
    if (mended) return [await mended];

    const key = keyOf(node, read);
    const known = this.#known.get(key);
    if (known) return known;
    const placed = this.#place(node, read);
    const facts = await probe(this.device, placed, inputs);
    const outputs = facts[0]!.constant
      ? [this.weight(tensorToProto(facts[0]!.constant, ''), node.output[0]!)]
      : this.#append(placed, inputs, facts);
    this.#known.set(key, outputs);
    return outputs;
  }

  /** The nodes that these values need. */
  nodesBehind(values: readonly Traced[]): NodeProto[] {
    const names = values.map(({ name }) => name);
    return nodesBehind(this.#nodes, names);
  }

  /** Inputs and outputs get their names as far as those differ. So do `inner` values, after them. */
  finish(name: string, inputs: readonly Named[], outputs: readonly Named[], inner: readonly Named[] = []): Model {
    const fresh = namer();
    const names = new Map<string, string>();
    const claim = ([wish, value]: Named) => names.set(value.name, fresh(wish));
    inputs.forEach(claim);
    // An output is made by a node of its own, so one that is also an input, a constant or another output is copied.
    const copies: NodeProto[] = [];
    const copyOf = (value: Traced, wish: string): Traced => {
      const copy = { ...value, name: this.freshName(wish) };
      const node = nodeProto('Identity', [value.name], [copy.name], { name: this.#freshNodeName('Identity') });
      copies.push(noted(node, placeOf(value)));
      return copy;
    };
    const results = outputs.map(([wish, value]) => {
      const own = value.producer && !names.has(value.name) ? value : copyOf(value, wish);
      claim([wish, own]);
      return own;
    });
    for (const named of inner) if (!names.has(named[1].name)) claim(named);

    const declare = (value: Traced) => tensorInfo(value.name, value.elementType, publicShape(value.dimensions));
    const graph = pruned(
      create(GraphProtoSchema, {
        name,
        node: [...this.#nodes, ...copies],
        initializer: this.#weights,
        input: inputs.map(([, value]) => declare(value)),
        output: results.map(declare),
        // Where it runs in segments, any value may be an input of one.
        valueInfo: this.#nodes.some(isPlaced) ? this.#values.filter(({ elementType }) => elementType).map(declare) : [],
      }),
    );
    const renamed = renameGraph(graph, (old) => getOrInsert(names, old, () => fresh(old)));
    const weightTypes = renamed.initializer.map(({ dataType }) => dataType);
    return new Model(modelOf(renamed, opsetsFor(renamed.node, weightTypes)), true);
  }

  /** The node with names that are this graph's. */
  #place(node: NodeProto, read: ReadonlyMap<string, Traced>): NodeProto {
    const own = new Map<string, string>();
    const rename = (name: string) => read.get(name)?.name ?? getOrInsert(own, name, () => this.freshName(name));
    return changed(renameValues(node, rename), { name: this.#freshNodeName(node.name || node.opType) });
  }

  #append(node: NodeProto, inputs: readonly Traced[], facts: readonly Facts[]): (Traced | undefined)[] {
    this.#nodes.push(node);
    let next = 0;
    const outputs = node.output.map((name) =>
      name ? { ...facts[next++]!, name, producer: { node, inputs } } : undefined,
    );
    for (const output of outputs) if (output) this.#values.push(output);
    return outputs;
  }
}

function placeOf({ producer }: Traced): Notes {
  return { device: producer && notesOn(producer.node).device };
}

function changesNothing(node: NodeProto, input: Traced | undefined): boolean {
  if (node.domain !== '' || notesOn(node).allReduce || (isPlaced(node) && !input?.sizes)) return false;
  if (node.opType === 'Cast') return attributesFromProto(node).to === input!.elementType;
  return node.opType === 'Identity' && !notesOn(node).barrier;
}

function contentOf({ data }: HostTensor): string {
  if (Array.isArray(data)) return JSON.stringify(data);
  return Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString('base64');
}

/** Equal for nodes that are sure to give the same values. A subgraph may draw random numbers of its own. */
function keyOf(node: NodeProto, read: ReadonlyMap<string, Traced>): unknown {
  if (subgraphsOf(node).length > 0) return Symbol();
  const input = node.input.map((name) => name && read.get(name)!.name);
  const output = node.output.map((name) => name && '+');
  const essence = nodeProto(node.opType, input, output, {
    domain: node.domain,
    attribute: node.attribute,
    metadataProps: noted(node, { origin: undefined }).metadataProps,
  });
  return createHash('sha256').update(toBinary(NodeProtoSchema, essence)).digest('base64');
}
