/** Follows sizes out of Shape and back into Reshape and its like, which ONNX's inference of one node cannot. */
import type { NodeProto } from 'onnx-buf';
import { onnxTypeNumbers } from '../../protocol/dtypes.js';
import { maximumRank } from '../../protocol/limits.js';
import { isConcrete } from '../../protocol/ports.js';
import { elementCount, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { elementsOf } from '../../protocol/values.js';
import type { Dimensions } from '../handle.js';
import { attributesFromProto } from '../onnx/protos.js';
import { int64Tensor } from '../ops/operands.js';
import { reductions, reshaping } from '../ops/traits.js';
import { broadcast, freshSymbol } from './symbols.js';
import type { Facts, Traced } from './traced.js';

type Operands = readonly (Traced | undefined)[];

/** What Shape or Size gives, where the input's dimensions tell. */
export function measure(node: NodeProto, input: Traced | undefined): Facts | undefined {
  const [dimensions, elementType] = [input?.dimensions, onnxTypeNumbers.int64];
  if (node.domain !== '' || !dimensions) return undefined;
  if (node.opType === 'Size' && isConcrete(dimensions)) {
    return { elementType, dimensions: [], constant: int64Tensor([elementCount(dimensions)], []) };
  }
  if (node.opType !== 'Shape') return undefined;
  const { start = 0, end = Infinity } = attributesFromProto(node);
  const sizes = dimensions.slice(Number(start), Number(end));
  const known = isConcrete(sizes) ? { constant: int64Tensor(sizes) } : { sizes };
  return { elementType, dimensions: [sizes.length], ...known };
}

const moving = new Set([...reshaping, 'Expand', 'Gather', 'Slice', 'Transpose']);

/** Whether the node only moves the elements of this input. */
export function carriesSizes({ opType }: NodeProto, position: number): boolean {
  return opType === 'Concat' || (position === 0 && moving.has(opType));
}

/** Stands an impossible size in for each symbol, so that the real kernels can move symbols about. */
export class SizeCodes {
  static readonly #first = -(2n ** 62n) - 1234567n;
  readonly #symbols: string[] = [];

  encode({ sizes, dimensions }: Traced): HostTensor {
    const codeOf = (symbol: string): bigint => {
      if (!this.#symbols.includes(symbol)) this.#symbols.push(symbol);
      return SizeCodes.#first + BigInt(this.#symbols.indexOf(symbol));
    };
    const codes = sizes!.map((size) => (typeof size === 'string' ? codeOf(size) : size));
    return int64Tensor(codes, dimensions as Shape);
  }

  decode(value: HostTensor): Pick<Facts, 'constant' | 'sizes'> {
    if (this.#symbols.length === 0) return { constant: value };
    const elements = [...(value.data as BigInt64Array)];
    const sizes = elements.map((code) => this.#symbols[Number(code - SizeCodes.#first)] ?? Number(code));
    if (isConcrete(sizes)) return { constant: value };
    return sizes.every((size) => typeof size === 'string' || Number.isSafeInteger(size)) ? { sizes } : {};
  }
}

type Refinement = (operands: Operands, node: NodeProto, inferred: Dimensions | undefined) => Dimensions | undefined;

const refinements = new Map<string, Refinement>([
  ['ConstantOfShape', ([shape]) => sizesIn(shape)],
  ['Expand', ([data, shape]) => broadcast(data?.dimensions, sizesIn(shape))],
  ['MaxUnpool', ([, , shape], _, inferred) => sizesIn(shape) ?? inferred],
  ['Reshape', ([data, shape], node) => reshaped(data?.dimensions, sizesIn(shape), node)],
]);

/** Improves on what ONNX's inference found for a node's output. */
export function refine(node: NodeProto, operands: Operands, inferred: Dimensions | undefined): Dimensions | undefined {
  const refinement = node.domain === '' ? refinements.get(node.opType) : undefined;
  if (!refinement) return inferred ?? fromFirstInput(node, operands[0]?.dimensions);
  // Inference takes a list of sizes whose length it does not know for an empty one, so it is not believed about the rank.
  const dimensions = refinement(operands, node, inferred);
  if (dimensions?.length !== inferred?.length) return dimensions;
  return dimensions?.map((size, axis) => (typeof inferred![axis] === 'number' ? inferred![axis] : size));
}

const keepingShape = new Set(['Binarizer', 'Imputer', 'MeanVarianceNormalization', 'Normalizer', 'Scaler']);

/** For operators that have no inference, or one that gives up when their axes or sizes are computed. */
function fromFirstInput(node: NodeProto, first: Dimensions | undefined): Dimensions | undefined {
  const { opType, domain } = node;
  if (domain !== '' && domain !== 'ai.onnx.ml') return undefined;
  if (keepingShape.has(opType)) return first;
  const keepsRank = opType === 'Split' || (reductions.includes(opType) && attributesFromProto(node).keepdims !== 0);
  return keepsRank ? first?.map(() => freshSymbol()) : undefined;
}

function sizesIn(list: Traced | undefined): Dimensions | undefined {
  if (list?.constant) return elementsOf(list.constant).map(Number);
  const length = list?.dimensions?.[0];
  return (
    list?.sizes ??
    (typeof length === 'number' && length <= maximumRank ? Array.from({ length }, freshSymbol) : undefined)
  );
}

function reshaped(old: Dimensions | undefined, asked: Dimensions | undefined, node: NodeProto): Dimensions | undefined {
  const copiesZeros = !attributesFromProto(node).allowzero;
  const sizes = asked?.map((size, axis) => (size === 0 && copiesZeros ? (old?.[axis] ?? freshSymbol()) : size));
  const others = sizes?.filter((size) => size !== -1);
  return sizes?.map((size) => (size === -1 ? ((old && quotient(old, others!)) ?? freshSymbol()) : size));
}

/** The product of some sizes over that of others, if that is one number or one symbol. */
function quotient(above: Dimensions, below: Dimensions): number | string | undefined {
  const symbols = above.filter((size) => typeof size === 'string');
  for (const size of below) {
    if (typeof size === 'number') continue;
    if (!symbols.includes(size)) return undefined;
    symbols.splice(symbols.indexOf(size), 1);
  }
  const knownProduct = (sizes: Dimensions) => elementCount(sizes.filter((size) => typeof size === 'number'));
  const factor = knownProduct(above) / knownProduct(below);
  if (symbols.length === 0) return Number.isInteger(factor) ? factor : undefined;
  return symbols.length === 1 && factor === 1 ? symbols[0] : undefined;
}
