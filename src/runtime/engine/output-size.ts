/** Tells how large an op's outputs will be before it runs, since too large a one kills the process. */
import { LRUCache } from 'lru-cache';
import { storage, type Dtype } from '../../protocol/dtypes.js';
import { invalid } from '../../protocol/errors.js';
import { maximumRank } from '../../protocol/limits.js';
import { broadcastShape, byteLengthOf, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { elementsOf } from '../../protocol/values.js';
import type { Attributes, Graph } from '../ops/graph.js';
import { parameterAt, signatureOf } from '../ops/signatures.js';
import { broadcasting, isSizingInput } from '../ops/traits.js';
import { countOf } from './gpu-tensor.js';
import { encodeModel } from './model.js';
import { CompiledModel } from './onnxruntime.js';

/** Outputs that cannot have more elements than this are too small to be worth sizing exactly. */
const harmlessElements = 2 ** 22;

const numbersIn = (tensor: HostTensor | undefined): number[] => elementsOf(tensor!).map(Number);
const shapeAttribute: SizeRule = (_, { shape }) => (shape as number[]).map(Number);

/** Gives a shape with as many elements as the output has. */
type SizeRule = (inputs: readonly HostTensor[], attributes: Attributes) => Shape;

/** Once these are lowered, their sizes pass through other nodes, and ONNX's inference loses track of them. */
const sizeRules: Readonly<Record<string, SizeRule>> = {
  CenterCropPad([input, sizes], { axes }) {
    const shape = [...input!.shape];
    for (const [position, size] of numbersIn(sizes).entries()) {
      shape.splice(Number((axes as number[] | undefined)?.[position] ?? position), 1, size);
    }
    return shape;
  },
  Multinomial: ([logits], { sample_size = 1 }) => [Number(sample_size), ...logits!.shape],
  OneHot: ([indices, depth]) => [...indices!.shape, Math.trunc(numbersIn(depth)[0] ?? 0)],
  RandomNormal: shapeAttribute,
  RandomUniform: shapeAttribute,
  Range(inputs) {
    const [start, limit, delta] = inputs.map((input) => elementsOf(input)[0]) as [number, number, number];
    return [Number(delta) === 0 ? 0 : Math.max(0, Math.ceil(Number(limit - start) / Number(delta)))];
  },
};

export class OutputSizer {
  readonly #sizing: boolean[];
  readonly #attributeGrowth: number;
  #inferred: LRUCache<string, Shape[]> | undefined;

  constructor(
    private readonly graph: Graph,
    private readonly lowered: Graph,
  ) {
    const node = graph.nodes[0]!;
    const parameters = signatureOf(node.op, node.opset).inputs;
    this.#sizing = node.inputs.flatMap((input, position) =>
      input ? isSizingInput(node.op, parameterAt(parameters, position)!.name) : [],
    );
    const lists = Object.values(node.attributes).map((value) => [value].flat());
    this.#attributeGrowth = lists.reduce((growth, list) => growth * (1 + list.length) * growthOf(list), 1);
  }

  /** Returns the shapes of the outputs, or none when they are sure to be small, or a promise on first meeting them. */
  predict(inputs: readonly HostTensor[]): Shape[] | Promise<Shape[]> {
    const { op, attributes } = this.graph.nodes[0]!;
    if (broadcasting.has(op)) {
      const shape = broadcastShape(inputs.map((input) => input.shape));
      if (shape) return [shape];
      throw invalid('The shapes do not broadcast: counting from the last, sizes must be equal or 1.');
    }
    if (this.#mostElements(inputs) <= harmlessElements) return [];
    if (sizeRules[op]) return [sizeRules[op](inputs, attributes)];
    return this.infer(inputs);
  }

  /** The shapes that ONNX's inference gives, with 1 for a size that it cannot tell. */
  infer(inputs: readonly HostTensor[]): Shape[] | Promise<Shape[]> {
    const key = inputs
      .map((input, position) => `${input.shape.join()}:${this.#sizesIn(input, position).join()}`)
      .join(' ');
    this.#inferred ??= new LRUCache({ max: 64 });
    return this.#inferred.get(key) ?? this.#load(inputs, key);
  }

  /** A generous bound: no operator grows faster than the product of all the sizes that it is given. */
  #mostElements(inputs: readonly HostTensor[]): number {
    let bound = this.#attributeGrowth;
    for (const [position, input] of inputs.entries()) {
      if (input.dtype === 'string') bound *= 1 + elementBytes(input.dtype, [input]);
      for (const size of input.shape) bound *= Math.max(size, 1);
      if (this.#sizing[position]) bound *= growthOf(this.#sizesIn(input, position));
    }
    return bound * Math.max(inputs.length, 1);
  }

  #sizesIn(input: HostTensor, position: number): unknown[] {
    return this.holdsSizes(input, position) ? elementsOf(input) : [];
  }

  /** Whether an input is a short list of sizes or axes. */
  holdsSizes(input: HostTensor, position: number): boolean {
    return Boolean(this.#sizing[position]) && countOf(input) <= 2 * maximumRank;
  }

  async #load(inputs: readonly HostTensor[], key: string): Promise<Shape[]> {
    const declarations = inputs.map((input, position) => (this.holdsSizes(input, position) ? input : input.shape));
    const model = await CompiledModel.load(encodeModel(this.lowered, declarations), 1);
    const shapes = model.inferred.map(({ sizes }) => sizes.map((size) => (typeof size === 'number' ? size : 1)));
    model.dispose();
    this.#inferred!.set(key, shapes);
    return shapes;
  }
}

/** A small number counts too, because a step of 1e-9 makes a long Range. */
function growthOf(values: readonly unknown[]): number {
  return values.reduce<number>((growth, value) => {
    const size = typeof value === 'number' || typeof value === 'bigint' ? Math.abs(Number(value)) : 0;
    return size > 0 ? growth * (1 + Math.max(size, 1 / size)) : growth;
  }, 1);
}

/** How many bytes an element is expected to take. Strings are taken to be as long as the inputs' are on average. */
export function elementBytes(dtype: Dtype, inputs: readonly HostTensor[]): number {
  if (dtype !== 'string') return storage[dtype].BYTES_PER_ELEMENT;
  const lengths = inputs.map((input) =>
    input.dtype === 'string' ? byteLengthOf(input) / Math.max(input.data.length, 1) : 0,
  );
  return Math.floor(Math.max(0, ...lengths));
}
