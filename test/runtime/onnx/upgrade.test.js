/** A model that is called runs at its own opset. In a trace its nodes are upgraded, and must give the same answers. */
import { TensorProto_DataType as DataType } from 'onnx-buf';
import t from 'tap';
import { call, float, floats, graph, importModel, node, weight } from '../../models.js';
import { anyServer, op, tensor } from '../../support.js';

const server = await anyServer(t);

const waves = (shape, dtype = 'float32') => {
  const length = shape.reduce((product, size) => product * size, 1);
  return tensor(
    dtype,
    Array.from({ length }, (_, at) => Math.sin(at * 1.7 + 0.3) * 3),
    shape,
  );
};
const image = waves([2, 4, 3, 5]);
const list = (values) => weight('float32', [values.length], values);
const integers = (values, shape = [values.length]) => weight('int64', shape, values);
const positive = (...shape) => weight('float32', shape, (at) => 0.5 + ((at * 7) % 5) / 4);

/** One node from `x` and some weights to outputs of the given dtypes. */
function single(opset, name, attributes, { x = image, weights = [], outputs = [x.dtype], opsets } = {}) {
  const named = (prefix, values) => Object.fromEntries(values.map((value, at) => [prefix + at, value]));
  const [constants, results] = [named('w', weights), named('y', outputs)];
  const nodes = [node(name, ['x', ...Object.keys(constants)], Object.keys(results), attributes)];
  const title = `${name} at opset ${opset} with ${Object.keys(attributes).join(', ') || 'defaults'}`;
  return { title, x, model: { opset, opsets, nodes, weights: constants, outputs: results } };
}

const runningSum = graph({
  inputs: { sum: ['float32', 2], item: ['float32', 2] },
  nodes: [node('Add', ['sum', 'item'], 'next'), node('Softmax', 'next', 'shares', { axis: 0 })],
  outputs: { next: ['float32', 2], shares: ['float32', 2] },
});
const branch = (name) => graph({ nodes: [node(name, 'x', name, { axes: [1] })], outputs: { [name]: 'float32' } });
const twice = ['float32', 'float32'];
const ml = (version) => ({ 'ai.onnx.ml': version });

const cases = [
  ...['Softmax', 'LogSoftmax', 'Hardmax'].map((name) => single(11, name, {})),
  single(9, 'Softmax', { axis: 2 }),
  single(12, 'Softmax', { axis: -1 }),
  ...['L1', 'L2', 'LogSumExp', 'Max', 'Mean', 'Min', 'Prod', 'SumSquare'].map((kind) =>
    single(13, `Reduce${kind}`, { axes: [-1, 1], keepdims: 0 }),
  ),
  single(13, 'ReduceLogSum', { axes: [0] }, { x: tensor('float32', [1, 2, 3, 4], [2, 2]) }),
  single(11, 'ReduceSum', { axes: [2] }),
  single(11, 'ReduceSum', {}),
  single(11, 'Squeeze', { axes: [0] }, { x: waves([1, 3, 1]) }),
  single(11, 'Unsqueeze', { axes: [-1, 0] }),
  single(9, 'Slice', { starts: [1, -3], ends: [9, -1], axes: [1, 3] }),
  single(11, 'Split', { axis: 1, split: [1, 3] }, { outputs: twice }),
  single(13, 'Split', { axis: 1 }, { outputs: twice }),
  single(9, 'TopK', { k: 2 }, { outputs: ['float32', 'int64'] }),
  single(10, 'Pad', { pads: [0, 0, 1, 0, 0, 0, 0, 2], value: 1.5 }, { x: waves([1, 1, 2, 2], 'float64') }),
  single(10, 'Pad', { pads: [0, 0, 1, 0, 0, 0, 0, 2], mode: 'reflect' }),
  single(10, 'Clip', { max: 0.5 }),
  single(10, 'Clip', { min: float(-1), max: float(2) }),
  single(9, 'Dropout', { ratio: 0.75 }),
  single(10, 'Dropout', { ratio: 0.75 }),
  single(7, 'Upsample', { scales: [1, 1, 1.5, 2.5] }),
  single(9, 'Upsample', { mode: 'linear' }, { weights: [list([1, 1, 2, 1.5])] }),
  single(10, 'Resize', {}, { weights: [list([1, 1, 1.7, 0.7])] }),
  single(10, 'Resize', { mode: 'linear' }, { weights: [list([1, 1, 1.7, 0.7])] }),
  single(11, 'Resize', { mode: 'cubic' }, { weights: [list([]), list([]), integers([2, 4, 5, 4])] }),
  single(9, 'Scatter', { axis: 1 }, { x: waves([1, 3]), weights: [integers([2], [1, 1]), positive(1, 1)] }),
  single(7, 'BatchNormalization', { spatial: 1 }, { weights: Array(4).fill(positive(4)) }),
  single(7, 'BatchNormalization', { spatial: 0 }, { weights: Array(4).fill(positive(4, 3, 5)) }),
  single(10, 'RoiAlign', { output_width: 2 }, { weights: [weight('float32', [1, 4], [0, 1, 3, 2]), integers([1])] }),
  single(16, 'GridSample', { mode: 'bicubic' }, { weights: [weight('float32', [2, 2, 1, 2], (at) => at / 9)] }),
  single(17, 'DFT', {}, { x: waves([1, 4, 3, 1]) }),
  single(17, 'DFT', { axis: 2 }, { x: waves([1, 4, 3, 1]) }),
  single(24, 'Swish', { alpha: 0.5 }),
  single(8, 'Affine', { alpha: 0.5, beta: 1.5 }),
  single(8, 'Scale', { scale: 0.5 }),
  single(8, 'ScaledTanh', { alpha: 0.5, beta: 1.5 }),
  single(8, 'ParametricSoftplus', { alpha: 0.5, beta: 1.5 }),
  single(8, 'ImageScaler', { scale: 0.5, bias: floats([1, 2, 3, 4]) }),
  single(8, 'Crop', { border: [1, 1, 2, 0] }),
  single(8, 'Crop', { border: [1, 0, 0, 0], scale: [2, 3] }),
  single(8, 'DynamicSlice', {}, { weights: [integers([1]), integers([3]), integers([3])] }),
  single(8, 'MeanVarianceNormalization', { across_channels: 0, normalize_variance: 0 }),
  single(8, 'MeanVarianceNormalization', { across_channels: 1, normalize_variance: 1 }),
  single(
    11,
    'ai.onnx.ml.LabelEncoder',
    { classes_strings: ['a', 'b'] },
    { x: tensor('string', ['b', 'c', 'a'], [3]), outputs: ['int64'], opsets: ml(1) },
  ),
  {
    title: 'Scan at opset 8, with a batch axis',
    x: waves([2, 3, 2]),
    model: {
      opset: 8,
      weights: { start: positive(2, 2) },
      nodes: [
        node('Scan', ['', 'start', 'x'], ['y0', 'y1'], { body: runningSum, num_scan_inputs: 1, directions: [1] }),
      ],
      outputs: { y0: 'float32', y1: 'float32' },
    },
  },
  {
    title: 'Range with lists of one number',
    x: tensor('float32', [4], [1]),
    model: {
      weights: { one: list([1]) },
      nodes: [node('Range', ['one', 'x', 'one'], 'y0')],
      outputs: { y0: 'float32' },
    },
  },
  {
    title: 'a weight of a type from opset 25',
    x: tensor('float32', [0.5], []),
    model: {
      opset: 25,
      irVersion: 13,
      weights: { w: { ...weight('uint8', [1], [0b11100100]), dataType: DataType.UINT2, dims: [4n] } },
      nodes: [node('DequantizeLinear', ['w', 'x'], 'y0')],
      outputs: { y0: 'float32' },
    },
  },
  {
    title: 'the branches of If',
    x: image,
    model: {
      opset: 11,
      weights: { yes: weight('bool', [], [true]) },
      nodes: [node('If', 'yes', 'y0', { then_branch: branch('ReduceSum'), else_branch: branch('ReduceMax') })],
      outputs: { y0: 'float32' },
    },
  },
];

function traced({ x: { dtype, shape }, model }, ...more) {
  const outputs = Object.keys(model.outputs);
  return [
    importModel('old', { ...model, inputs: { x: [dtype, ...shape] } }),
    { type: 'trace.start', name: 'new', inputs: [{ name: 'x', dtype, shape }] },
    call('old', ['x'], { outputs }),
    ...more,
    { type: 'trace.end', outputs: [...outputs, ...more.flatMap((command) => command.outputs)] },
  ];
}

function near(t, found, expected) {
  const rounded = (value, at, { data }) =>
    Math.abs(value - data[at]) < 1e-5 * (1 + Math.abs(value)) ? data[at] : value;
  const values = ({ dtype, shape, data }) => ({ dtype, shape, data });
  t.strictSame(
    found.map((output, position) => ({
      ...values(output),
      data: output.data.map((value, at) => rounded(value, at, expected[position])),
    })),
    expected.map(values),
  );
}

for (const example of cases) {
  t.test(example.title, async (t) => {
    const calls = ['old', 'new'].map((name) => call(name, [example.x], { fetch: true }));
    const { error, results } = await server.run(traced(example), calls);
    if (error) throw new Error(error.message);
    near(t, results.at(-1).outputs, results.at(-2).outputs);
  });
}

t.test('GroupNormalization at opset 18 has a scale and a bias for each group', async (t) => {
  const x = tensor('float32', [1, 3, 10, 30], [1, 4, 1]);
  const example = single(18, 'GroupNormalization', { num_groups: 2 }, { x, weights: [list([2, 3]), list([0, 10])] });
  const { error, results } = await server.run(traced(example), call('new', [x], { fetch: true }));
  t.equal(error, undefined);
  near(t, results.at(-1).outputs, [{ ...x, data: [-2, 2, 7, 13] }]);
});

t.test('operators that no one opset runs are named', async (t) => {
  const example = single(21, 'GlobalLpPool', {});
  const { error } = await server.run(traced(example, op('CumProd', ['x', 0], ['products'])));
  t.match(error, { code: 'UNIMPLEMENTED', message: /GlobalLpPool runs only up to opset 21.*CumProd.*opset 26/ });
});

t.test('dtypes whose kernels load only at old opsets work in a trace', async (t) => {
  for (const [name, x, attrs] of [
    ['Mish', tensor('float64', [-800, -1, 0.5, 800], [4])],
    ['ReduceLogSumExp', tensor('uint32', [1, 5, 5, 5], [4])],
    ['HannWindow', tensor('int64', [4], []), { output_datatype: 'float16' }],
  ]) {
    const { error, results } = await server.run(
      { type: 'trace.start', name: 'f', inputs: [{ name: 'x', dtype: x.dtype, shape: x.shape }] },
      op(name, ['x'], ['y'], { attrs }),
      { type: 'trace.end', outputs: ['y'] },
      call('f', [x], { fetch: true }),
    );
    t.equal(error, undefined, name);
    const data = { Mish: [0, -0.3034015, 0.3752452, 800], ReduceLogSumExp: [6], HannWindow: [0, 0.5, 1, 0.5] }[name];
    near(t, results.at(-1).outputs, [{ dtype: attrs?.output_datatype ?? x.dtype, shape: [data.length], data }]);
  }
});
