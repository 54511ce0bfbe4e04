/** Each operator whose meaning or form changed after opset 7, and how to say the old one with the new. */
import { create } from '@bufbuild/protobuf';
import { AttributeProto_AttributeType as AttributeType, AttributeProtoSchema, type AttributeProto } from 'onnx-buf';
import type { Draft } from './draft.js';
import { changed } from './messages.js';
import { untyped } from './protos.js';

type Upgrade = (draft: Draft) => void;

const text = (attribute: AttributeProto | undefined): string | undefined =>
  attribute && Buffer.from(attribute.s).toString();

/** Lists of integers that became the inputs after the first. An empty one means what leaving it out does. */
const listsToInputs =
  (...names: string[]): Upgrade =>
  (draft) => {
    for (const [position, name] of names.entries()) {
      const values = draft.take(name)?.ints;
      if (values?.length) draft.setInput(position + 1, draft.integers(values));
    }
  };

/** It used to work on the matrix whose columns are all the axes from `axis` on. */
const softmax: Upgrade = (draft) => {
  const [x, axis] = [draft.input(0), draft.attribute('axis')?.i ?? 1n];
  if (axis === -1n) return;
  draft.setInput(0, draft.add('Flatten', [x], { axis }));
  draft.set({ axis: -1 });
  draft.follow(0, 'Reshape', [draft.add('Shape', [x])], { allowzero: 1 });
};

/** Upsample, and Resize before it had a choice of coordinates. */
function asymmetricResize(draft: Draft, scales: string, mayShrink: boolean): void {
  const mode = text(draft.attribute('mode'))?.toLowerCase() ?? 'nearest';
  const settings = { mode: mode === 'bilinear' ? 'linear' : mode, coordinate_transformation_mode: 'asymmetric' };
  let x = draft.input(0);
  if (mayShrink && mode === 'nearest') {
    // ONNX Runtime rounds up on the axes that shrink, and down on those that grow.
    const one = draft.floats([1]);
    x = draft.add('Resize', [x, '', draft.add('Min', [scales, one])], { ...settings, nearest_mode: 'ceil' });
    scales = draft.add('Max', [scales, one]);
  }
  draft.become('Resize', [x, '', scales], { ...settings, nearest_mode: 'floor' });
}

const upsample: Upgrade = (draft) => {
  const scales = draft.attribute('scales');
  asymmetricResize(draft, scales ? draft.floats(scales.floats) : draft.input(1), false);
};

const resize: Upgrade = (draft) => {
  if (draft.opset < 11) return asymmetricResize(draft, draft.input(1), true);
  // Inputs that did not apply were given as empty tensors.
  if (text(draft.attribute('coordinate_transformation_mode')) !== 'tf_crop_and_resize') draft.setInput(1, '');
  if (draft.node.input[3]) draft.setInput(2, '');
};

const split: Upgrade = (draft) => {
  listsToInputs('split')(draft);
  if (!draft.node.input[1]) draft.set({ num_outputs: draft.node.output.length });
};

const pad: Upgrade = (draft) => {
  draft.setInput(1, draft.integers(draft.take('pads')?.ints ?? []));
  const value = draft.take('value')?.f;
  if (value) draft.setInput(2, draft.scalar(value));
};

const clip: Upgrade = (draft) => {
  for (const [position, name] of ['min', 'max'].entries()) {
    const bound = draft.take(name);
    if (bound) draft.setInput(position + 1, draft.scalar(bound.f));
  }
};

/** It had no way to ask for training, so its ratio never mattered. */
const dropout: Upgrade = (draft) => {
  draft.take('ratio');
  if (draft.opset < 10) draft.follow(1, 'CastLike', [draft.input(0)]);
};

const batchNormalization: Upgrade = (draft) => {
  const { input, output } = draft.node;
  if (output.slice(3).some(Boolean)) throw draft.unsupported('gives its saved statistics');
  // Training was asked for by naming the statistics as outputs.
  const isTraining = output.slice(1).some(Boolean);
  draft.node.output = isTraining ? [0, 1, 2].map((position) => output[position] || draft.freshName()) : [output[0]!];
  if (isTraining) draft.set({ training_mode: 1 });
  if (draft.take('spatial')?.i !== 0n) return;

  // Each position had statistics of its own, as if it were a channel.
  const [x, all] = [draft.input(0), draft.integers([-1])];
  draft.node.input = [draft.add('Flatten', [x]), ...input.slice(1).map((name) => draft.add('Reshape', [name, all]))];
  draft.follow(0, 'Reshape', [draft.add('Shape', [x])], { allowzero: 1 });
};

/** The scale and the bias had one value for each group, and now have one for each channel. */
const groupNormalization: Upgrade = (draft) => {
  const channels = draft.add('Shape', [draft.input(0)], { start: 1, end: 2 });
  const perGroup = draft.add('Div', [channels, draft.integers([draft.attribute('num_groups')?.i ?? 1])]);
  for (const position of [1, 2]) {
    const column = draft.add('Unsqueeze', [draft.input(position), draft.integers([1])]);
    draft.setInput(position, draft.add('Reshape', [draft.add('Expand', [column, perGroup]), channels]));
  }
};

const gridSample: Upgrade = (draft) => {
  const mode = text(draft.attribute('mode'));
  if (mode?.startsWith('bi')) draft.set({ mode: mode.slice('bi'.length) });
};

/** Every input and output had a leading batch axis, so it becomes a scan over that axis of a scan over the next. */
const batchedScan: Upgrade = (draft) => {
  const [lengths, ...inputs] = draft.node.input;
  if (lengths) throw draft.unsupported('takes sequence lengths');
  const [body, directions] = [draft.attribute('body'), draft.take('directions')];
  if (!body?.g) return;
  if (directions) draft.set({ scan_input_directions: directions.ints });

  const fresh = (names: readonly string[]) => names.map(() => draft.freshName());
  const [input, output] = [fresh(inputs), fresh(draft.node.output)];
  const inner = changed(draft.node, { name: `${draft.node.name}/${draft.freshName()}`, input, output });
  const g = changed(body.g, {
    node: [inner],
    input: input.map(untyped),
    output: output.map(untyped),
    initializer: [],
    valueInfo: [],
  });
  draft.become('Scan', inputs, { num_scan_inputs: inputs.length });
  draft.node.attribute.push(create(AttributeProtoSchema, { name: 'body', type: AttributeType.GRAPH, g }));
};

/** It mapped between labels and their positions, in whichever direction its input asked for. */
const labelEncoder: Upgrade = (draft) => {
  const classes = draft.take('classes_strings');
  if (!classes) throw draft.unsupported('has no classes');
  draft.node.opType = 'CategoryMapper';
  draft.node.attribute.push(changed(classes, { name: 'cats_strings' }));
  draft.set({ cats_int64s: classes.strings.map((_, position) => position) });
};

const setting = (draft: Draft, name: string, otherwise: number): string =>
  draft.scalar(draft.attribute(name)?.f ?? otherwise);

/** alpha · op(beta · x) */
const scaledActivation =
  (opType: string): Upgrade =>
  (draft) => {
    const activation = draft.add(opType, [draft.add('Mul', [draft.input(0), setting(draft, 'beta', 1)])]);
    draft.become('Mul', [activation, setting(draft, 'alpha', 1)]);
  };

const affine: Upgrade = (draft) => {
  const scaled = draft.add('Mul', [draft.input(0), setting(draft, 'alpha', 1)]);
  draft.become('Add', [scaled, setting(draft, 'beta', 0)]);
};

const imageScaler: Upgrade = (draft) => {
  const [x, biases] = [draft.input(0), draft.attribute('bias')?.floats ?? [0]];
  const bias = draft.add('CastLike', [draft.floats(biases, [biases.length, 1, 1]), x]);
  draft.become('Add', [draft.add('Mul', [x, setting(draft, 'scale', 1)]), bias]);
};

/** `border` is left, top, right and bottom; `scale` is a height and a width, and overrides the last two. */
const crop: Upgrade = (draft) => {
  const [left = 0n, top = 0n, right = 0n, bottom = 0n] = draft.attribute('border')?.ints ?? [];
  const [height, width] = draft.attribute('scale')?.ints ?? [];
  const fromEnd = (margin: bigint): bigint => -margin || 2n ** 63n - 1n;
  const ends = height && width ? [top + height, left + width] : [fromEnd(bottom), fromEnd(right)];
  draft.become('Slice', [draft.input(0), ...[[top, left], ends, [2, 3]].map((values) => draft.integers(values))]);
};

const meanVarianceNormalization: Upgrade = (draft) => {
  // ONNX's checker fails on the newer forms unless their default axes are spelt out.
  if (draft.attribute('axes')) return;
  const [x, axes] = [draft.input(0), draft.take('across_channels')?.i ? [0, 1, 2, 3] : [0, 2, 3]];
  if (draft.take('normalize_variance')?.i !== 0n) return draft.set({ axes });
  draft.become('Sub', [x, draft.add('ReduceMean', [x, draft.integers(axes)])]);
};

const swish: Upgrade = (draft) => {
  const x = draft.input(0);
  const scaled = draft.attribute('alpha') ? draft.add('Mul', [x, setting(draft, 'alpha', 1)]) : x;
  draft.become('Mul', [x, draft.add('Sigmoid', [scaled])]);
};

const reductions = ['L1', 'L2', 'LogSum', 'LogSumExp', 'Max', 'Mean', 'Min', 'Prod', 'SumSquare'];

/** An operator, the first opset at which it needs no upgrade, and the upgrade. */
const table: readonly (readonly [string, number, Upgrade])[] = [
  ['BatchNormalization', 14, batchNormalization],
  ['Clip', 11, clip],
  ['DFT', 20, (draft) => draft.setInput(2, draft.integers([draft.take('axis')?.i ?? 1], []))],
  ['Dropout', 12, dropout],
  ['GridSample', 20, gridSample],
  ['GroupNormalization', 21, groupNormalization],
  ['Hardmax', 13, softmax],
  ['LogSoftmax', 13, softmax],
  ['Pad', 11, pad],
  ...reductions.map((kind) => [`Reduce${kind}`, 18, listsToInputs('axes')] as const),
  ['ReduceSum', 13, listsToInputs('axes')],
  ['Resize', 13, resize],
  ['RoiAlign', 16, (draft) => draft.set({ coordinate_transformation_mode: 'output_half_pixel' })],
  ['Scan', 9, batchedScan],
  ['Scatter', Infinity, (draft) => (draft.node.opType = 'ScatterElements')],
  ['Slice', 10, listsToInputs('starts', 'ends', 'axes')],
  ['Softmax', 13, softmax],
  ['Split', 18, split],
  ['Squeeze', 13, listsToInputs('axes')],
  ['TopK', 10, (draft) => draft.setInput(1, draft.integers([draft.take('k')?.i ?? 0]))],
  ['Unsqueeze', 13, listsToInputs('axes')],
  ['Upsample', Infinity, upsample],
  ['ai.onnx.ml.LabelEncoder', 2, labelEncoder],

  // ONNX withdrew these experiments, and ONNX Runtime still runs them in old models.
  ['Affine', 10, affine],
  ['Crop', 10, crop],
  ['DynamicSlice', 10, (draft) => (draft.node.opType = 'Slice')],
  ['ImageScaler', 10, imageScaler],
  ['MeanVarianceNormalization', Infinity, meanVarianceNormalization],
  ['ParametricSoftplus', 10, scaledActivation('Softplus')],
  ['Scale', 10, (draft) => draft.become('Mul', [draft.input(0), setting(draft, 'scale', 1)])],
  ['ScaledTanh', 10, scaledActivation('Tanh')],

  // It loads at opset 24 and at no other.
  ['Swish', Infinity, swish],
];

export const oldForms = new Map(table.map(([op, until, upgrade]) => [op, { until, upgrade }]));
