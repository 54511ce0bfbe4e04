/** Refuses inputs that would kill the process, or that ONNX Runtime would silently get wrong. */
import { dtypeOfOnnxNumber, isFloat } from '../../protocol/dtypes.js';
import { invalid } from '../../protocol/errors.js';
import { elementCount, formatShape, type HostTensor } from '../../protocol/tensor.js';
import { elementsOf } from '../../protocol/values.js';
import type { Node } from './graph.js';

export type Use = Pick<Node, 'op' | 'attributes'>;
type Inputs = readonly (HostTensor | undefined)[];

/** Returns what is wrong, if anything. */
type Guard<Input = Pick<HostTensor, 'shape'>> = (
  inputs: readonly [Input, ...(Input | undefined)[]],
  node: Use,
) => string | false | undefined;

const negativeSize: Guard = (_, { attributes }) =>
  (attributes.shape as number[]).some((size) => size < 0) && 'No size in "shape" may be negative.';

const notEmpty: Guard = ([{ shape }]) => shape.includes(0) && 'The first input may not be empty.';

/** Attributes that count something. Kernels multiply and divide by them unchecked. */
const countAttributes = [
  'batch_dims',
  'blocksize',
  'group',
  'hidden_size',
  'kv_num_heads',
  'num_groups',
  'num_heads',
  'q_num_heads',
];

/** The attributes that may pass 2^53: data, and bounds that are clamped. Kernels and gradients compute with the others, and overflow. */
const wideAttributes = /int64|_ints?$|^(starts?|ends?|ignore_index|maxsplit|seed)$/;

/** The inputs whose first element a kernel reads without asking whether there is one. */
const singleInputs: Readonly<Record<string, Readonly<Record<string, number>>>> = {
  DFT: { dft_length: 1, axis: 2 },
  Dropout: { training_mode: 2 },
  If: { cond: 0 },
  Loop: { M: 0, cond: 1 },
  MelWeightMatrix: { num_mel_bins: 0, dft_length: 1, sample_rate: 2, lower_edge_hertz: 3, upper_edge_hertz: 4 },
  OneHot: { depth: 1 },
  Range: { start: 0, limit: 1, delta: 2 },
  STFT: { frame_step: 1, frame_length: 3 },
};

/** On a kernel with no taps, a convolution never ends. */
const hasTaps =
  (position: number): Guard =>
  (inputs) =>
    inputs[position]!.shape.includes(0, 2) && "The weight's kernel may not be empty.";

/** Kernels divide these in the dtype of their result. */
const floatResult: Guard = (_, { attributes: { output_datatype = 1 } }) =>
  !isFloat(dtypeOfOnnxNumber(output_datatype) ?? 'float32') && '"output_datatype" must be a float. Cast the result.';

const mostSamples = 1024;

const shapeGuards: Readonly<Record<string, Guard>> = {
  Attention([{ shape }, key], { attributes }) {
    const { q_num_heads, kv_num_heads, qk_matmul_output_mode = 0 } = attributes;
    if (![0, 1, 2, 3].includes(qk_matmul_output_mode as number)) return '"qk_matmul_output_mode" must be 0 to 3.';
    if (shape.length === 4 && (shape[1] === 0 || key!.shape[1] === 0)) return 'Q and K need at least one head.';
    return (
      shape.length === 3 &&
      !(q_num_heads && kv_num_heads) &&
      'Inputs of three dimensions need "q_num_heads" and "kv_num_heads".'
    );
  },
  BatchNormalization: (_, { attributes: { training_mode = 0 } }) =>
    training_mode !== 0 && training_mode !== 1 && '"training_mode" must be 0 or 1.',
  Conv: hasTaps(1),
  ConvInteger: hasTaps(1),
  ConvTranspose: hasTaps(1),
  DeformConv: hasTaps(1),
  FeatureVectorizer: (inputs) => inputs.some((input) => input?.shape.includes(0)) && 'No input may be empty.',
  GatherND: (inputs, { attributes: { batch_dims = 0 } }) =>
    inputs.some((input) => input!.shape.length <= (batch_dims as number)) &&
    '"batch_dims" must be below the rank of both inputs.',
  GRU: notEmpty,
  InstanceNormalization: notEmpty,
  LSTM: notEmpty,
  MelWeightMatrix: floatResult,
  QLinearConv: ([, , , weight]) => weight!.shape.includes(0) && 'The weight may not be empty.',
  RNN: notEmpty,
  RoiAlign([image], { attributes: { sampling_ratio = 0 } }) {
    if ((sampling_ratio as number) > mostSamples) return `"sampling_ratio" may be at most ${mostSamples}.`;
    return image.shape.includes(0, 2) && "The image's height and width may not be 0.";
  },
  TfIdfVectorizer(_, { attributes }) {
    const [starts, indexes] = [attributes.ngram_counts, attributes.ngram_indexes] as [number[], number[]];
    const pool = (attributes.pool_strings ?? attributes.pool_int64s ?? []) as unknown[];
    const grams = starts.map(
      (start, order) => (Number(starts[order + 1] ?? pool.length) - Number(start)) / (order + 1),
    );
    const total = grams.reduce((sum, count) => sum + count, 0);
    return total > indexes.length && `"ngram_indexes" must have an index for each of the pool's ${total} n-grams.`;
  },
  Unique: ([{ shape }], { attributes }) =>
    'axis' in attributes && shape.includes(0) && 'With "axis", X may not be empty.',
  Multinomial([{ shape }], { attributes }) {
    if (shape.length !== 2 || shape[1] === 0) return `The input must be [batch,classes], not ${formatShape(shape)}.`;
    return ((attributes.sample_size ?? 1) as number) < 1 && '"sample_size" must be at least 1.';
  },
  RandomNormal: negativeSize,
  RandomUniform: negativeSize,
};

/** A cluster is not guarded again while these values stay the same. So none reads its first input's, unless they are sizes. */
const valueGuards: Readonly<Record<string, Guard<HostTensor>>> = {
  // Outside two dimensions, the kernel takes a dilated block's span for its taps, and so misplaces rows.
  Col2Im([{ shape }, , blockShape], { attributes }) {
    const block = elementsOf(blockShape!).map(Number);
    const isDilated = block.map(
      (size, axis) => size > 1 && ((attributes.dilations as number[] | undefined)?.[axis] ?? 1) > 1,
    );
    const hasChannels = shape[1] !== elementCount(block);
    const isMisplaced = block.length !== 2 && isDilated.slice(hasChannels ? 0 : 1).includes(true);
    return isMisplaced && 'With "dilations", the image must have two dimensions. Give a line a height of 1.';
  },
  Dropout([, ratio, training]) {
    if (!ratio || !training) return undefined;
    const rate = ratio.data.length === 1 ? (elementsOf(ratio)[0] as number) : NaN;
    return !(rate >= 0 && rate < 1) && 'The ratio must be one number, at least 0 and below 1.';
  },
  Range(inputs) {
    const [start, limit, delta] = inputs.map((input) => elementsOf(input!)[0]) as [number, number, number];
    if (![start, limit, delta].every((value) => Number.isFinite(Number(value)))) return 'The inputs must be finite.';
    return typeof start === 'bigint' && Math.abs(Number(limit - start)) >= 2 ** 63 && 'limit - start must fit int64.';
  },
  STFT([, , window, frameLength]) {
    if (!window && !frameLength) return 'It needs a window or a frame_length.';
    if (frameLength && !(Number(elementsOf(frameLength)[0]) > 0)) return 'frame_length must be a positive number.';
    return (
      window && (window.shape.length !== 1 || window.shape.includes(0)) && 'The window must be a vector, and not empty.'
    );
  },
};

export function guardReadsInputs(op: string): boolean {
  return op in singleInputs || op in shapeGuards || op in valueGuards;
}

export function guardReadsValues(op: string): boolean {
  return op in valueGuards;
}

/** The binding passes strings as C strings in UTF-8, so it would cut or mend these without a word. */
export function guardStrings(inputs: Inputs): void {
  for (const input of inputs) {
    if (input?.dtype !== 'string') continue;
    if ((input.data as string[]).some((text) => text.includes('\0') || !text.isWellFormed())) {
      throw invalid('An operator cannot take a string that holds a NUL character or half of a surrogate pair.');
    }
  }
}

export function guard(node: Node, inputs: Inputs): void {
  guardStrings(inputs);
  guardOperands(node, inputs);
}

/** Once for each node, and before `guardOperands`, which relies on it. */
export function guardAttributes({ attributes }: Use): void {
  for (const name of countAttributes) {
    const count = attributes[name] as number | undefined;
    if (count !== undefined && !(count >= 0 && count < 2 ** 31))
      throw invalid(`"${name}" must be a count, not ${count}.`);
  }
  if (attributes.group === 0) throw invalid('"group" must be at least 1.');
  for (const [name, value] of Object.entries(attributes)) {
    // Only an integer beyond 2^53 is a bigint.
    if (!wideAttributes.test(name) && [value].flat().some((item) => typeof item === 'bigint')) {
      throw invalid(`"${name}" is out of range.`);
    }
  }
}

/** A trace asks this too, so a guard reads no values where a shape will do. */
export function guardOperands(node: Use, inputs: Inputs): void {
  const singles = singleInputs[node.op];
  for (const name in singles) {
    const shape = inputs[singles[name]!]?.shape;
    if (shape?.some((size) => size === 0 || size > 1)) throw invalid(`${name} must be one value.`);
  }
  const complaint = (valueGuards[node.op] ?? shapeGuards[node.op])?.(inputs as [HostTensor], node);
  if (complaint) throw invalid(complaint);
}
