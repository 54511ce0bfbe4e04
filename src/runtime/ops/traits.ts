/** Facts about operators that ONNX's registry states only in prose. */
import { operators, parameterAt, type Signature } from './signatures.js';

const words = (text: string): string[] => text.trim().split(/\s+/);

export const reductions = [...operators.keys()].filter((op) => op.startsWith('Reduce'));

/** Operators whose one output has the shape that all of their inputs broadcast to. */
export const broadcasting = new Set(
  words(`Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean
    Min Mod Mul Or Pow StringConcat Sub Sum Where Xor`),
);

/** Operators whose first output has the shape of their first input. The list need not be complete. */
export const shapePreserving = new Set(
  words(`Abs Cast Ceil Clip Cos Elu Erf Exp Floor Gelu Identity LeakyRelu Log LogSoftmax Neg Not Reciprocal Relu Round Selu
    Sigmoid Sign Sin Softmax Softplus Sqrt Tanh`),
);

/** Operators that change only the shape, so that their output can share their input's bytes. */
export const reshaping = new Set(words('Flatten Reshape Squeeze Unsqueeze'));

/** ScatterND's threads race on an index that is given twice. */
export function racesOnThreads(op: string): boolean {
  return op === 'ScatterND';
}

/** Operators for which the shape of an output depends on all the data. */
export const dataDependent = new Set(words('Compress NonMaxSuppression NonZero StringNormalizer StringSplit Unique'));

/** Inputs that are lists of sizes or axes, so that a bare scalar stands for a list of one. */
const listInputs: Readonly<Record<string, readonly string[]>> = {
  ...Object.fromEntries([...reductions, 'Squeeze', 'Unsqueeze'].map((op) => [op, ['axes']])),
  AffineGrid: ['size'],
  CenterCropPad: ['shape'],
  Col2Im: ['image_shape', 'block_shape'],
  ConstantOfShape: ['input'],
  Expand: ['shape'],
  MaxUnpool: ['output_shape'],
  Pad: ['pads', 'axes'],
  Reshape: ['shape'],
  Resize: ['roi', 'scales', 'sizes'],
  Slice: ['starts', 'ends', 'axes', 'steps'],
  Split: ['split'],
  Tile: ['repeats'],
  TopK: ['K'],
  Upsample: ['scales'],
};

/** Inputs that are one number, which decides the shape of an output. */
const scalarSizingInputs: Readonly<Record<string, readonly string[]>> = {
  BlackmanWindow: ['size'],
  DFT: ['dft_length', 'axis'],
  HammingWindow: ['size'],
  HannWindow: ['size'],
  MelWeightMatrix: ['num_mel_bins', 'dft_length'],
  OneHot: ['depth'],
  Range: ['start', 'limit', 'delta'],
  STFT: ['frame_step', 'frame_length'],
};

/** Inputs with one element for each item of a batch or each channel, of which there may be just one. */
const perItemInputs: Readonly<Record<string, readonly string[]>> = {
  ...Object.fromEntries(['GRU', 'LSTM', 'RNN', 'ReverseSequence'].map((op) => [op, ['sequence_lens']])),
  BatchNormalization: ['scale', 'B', 'input_mean', 'input_var'],
  Compress: ['condition'],
  Conv: ['B'],
  ConvTranspose: ['B'],
  InstanceNormalization: ['scale', 'B'],
  RoiAlign: ['batch_indices'],
  TensorScatter: ['write_indices'],
};

/** Whether a bare scalar for this input stands for a list of one. */
export function wantsVector(op: string, input: string): boolean {
  return Boolean(listInputs[op]?.includes(input) ?? perItemInputs[op]?.includes(input));
}

/** Whether an input's values, and not only its shape, decide the shape of an output. */
export function isSizingInput(op: string, input: string): boolean {
  return Boolean((listInputs[op] ?? scalarSizingInputs[op])?.includes(input));
}

export function isSizingPosition({ name, inputs }: Signature, position: number): boolean {
  return isSizingInput(name, parameterAt(inputs, position)!.name);
}

/** Whether a gradient rule needs an input's values in order to choose its ops. */
export function isStructuralInput(op: string, input: string): boolean {
  return isSizingInput(op, input) || (input === 'axis' && op.startsWith('Cum'));
}

const settings: Readonly<Record<string, readonly string[]>> = {
  BatchNormalization: ['input_mean', 'input_var'],
  CastLike: ['target_type'],
  Dropout: ['ratio'],
  NegativeLogLikelihoodLoss: ['weight'],
  RoiAlign: ['rois'],
  RotaryEmbedding: ['cos_cache', 'sin_cache'],
  SoftmaxCrossEntropyLoss: ['weights'],
};

/** Whether an input may be a float, but is a statistic or a setting, which training must leave alone. */
export function isSetting(op: string, input: string): boolean {
  return isSizingInput(op, input) || Boolean(settings[op]?.includes(input));
}

/** Attributes that name an element type. */
export const dtypeAttributes = new Set(
  words('to dtype output_dtype output_datatype stash_type softmax_precision precision'),
);

/** Operators that only move, select or compare values, and so give the same answer in any dtype that holds them. */
export const selecting = new Set(
  words(`ArgMax ArgMin Binarizer Ceil CenterCropPad Clip Compress Concat DepthToSpace Equal Expand EyeLike Flatten Floor
    Gather GatherElements GatherND GlobalMaxPool Greater GreaterOrEqual Identity IsInf IsNaN Less LessOrEqual Max
    MaxPool Min NonZero OneHot Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Round Shape Sign Size Slice
    SpaceToDepth Split Squeeze Tile TopK Transpose Trilu Unique Unsqueeze Where`),
);

/** Operators whose integer answer, found in a wider dtype and cut back down, is the narrow dtype's own. */
export const modular = new Set(
  words(`Abs Add BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CumProd CumSum Div Einsum MatMul Mod Mul Neg Range
    Sub`),
);

/** Operators that treat integers as bits, so that the signed dtype of the same width serves for an unsigned one. */
export const signless = new Set(
  words(`Add BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad CumProd CumSum DepthToSpace Einsum Equal Expand
    EyeLike MatMul Mul NonZero Pad SpaceToDepth Sub Tile Trilu Where`),
);

const randomOperators = new Set(
  words('Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike'),
);

export function isRandom(op: string, inputCount: number): boolean {
  // Dropout draws only in training mode, which is its third input.
  return randomOperators.has(op) || (op === 'Dropout' && inputCount === 3);
}

/** Operators that take functions as attributes. Scan's first form, with its batches, runs only in imported models. */
export function isControlFlow({ name, since }: Signature): boolean {
  return name === 'If' || name === 'Loop' || (name === 'Scan' && since > 8);
}
