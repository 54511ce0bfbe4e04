/** ONNX models that are spoiled as bytes or as messages, or whose one node does not fit its inputs. */
import { clone, create, fromBinary, ScalarType, toBinary } from '@bufbuild/protobuf';
import { reflect } from '@bufbuild/protobuf/reflect';
import { AttributeProto_AttributeType as AttributeType, ModelProtoSchema } from 'onnx-buf';
import { onnxTypeNumbers } from '../../dist/protocol/dtypes.js';
import { operators } from '../../dist/runtime/ops/signatures.js';
import { call, externalWeight, graph, importModel, localFunction, model, node, reference, weight } from '../models.js';
import { gradient, put, tape } from '../support.js';
import { spoiledBytes } from './malformed.js';
import { illFitting } from './operators.js';
import { words } from './random.js';
import { filled } from './specimens.js';

const ones = (...shape) => weight('float32', shape, () => 1);
const integers = (...values) => weight('int64', [values.length], values);
const matrix = ['float32', 2, 2];
const branch = (op) => graph({ nodes: [node(op, 'x', 'out')], outputs: { out: matrix } });
const ofMatrix = (fields) => ({ inputs: { x: matrix }, outputs: { y: 'float32' }, ...fields });
const sparse = { values: { ...ones(2), name: 'w' }, indices: integers(0, 3), dims: [2n, 2n] };

/** Between them they have most of what a model can. Each takes a matrix `x`. */
const samples = [
  ofMatrix({
    weights: { shape: integers(1, 1, 2, 2), w: ones(2, 1, 1, 1), b: ones(2), v: ones(3, 2) },
    nodes: [
      node('Reshape', ['x', 'shape'], 'image'),
      node('Conv', ['image', 'w', 'b'], 'c', { pads: [0, 0, 0, 0] }),
      node('BatchNormalization', ['c', 'b', 'b', 'b', 'b'], 'n'),
      node('MaxPool', 'n', 'p', { kernel_shape: [2, 2] }),
      node('Flatten', 'p', 'f'),
      node('Gemm', ['f', 'v'], 'y', { transB: 1 }),
    ],
  }),
  ofMatrix({
    weights: { yes: weight('bool', [], [true]) },
    nodes: [node('If', 'yes', 'y', { then_branch: branch('Neg'), else_branch: branch('Relu') })],
  }),
  ofMatrix({
    weights: { count: weight('int64', [], [2]) },
    nodes: [
      node('Loop', ['count', '', 'x'], 'y', {
        body: graph({
          inputs: { i: ['int64'], go: ['bool'], s: matrix },
          nodes: [node('Identity', 'go', 'on'), node('Add', ['s', 'x'], 't')],
          outputs: { on: ['bool'], t: matrix },
        }),
      }),
    ],
  }),
  ofMatrix({
    functions: [
      localFunction('Leak', {
        inputs: 'a',
        outputs: 'b',
        attributes: { slope: 0.5 },
        nodes: [node('LeakyRelu', 'a', 'b', { alpha: reference('FLOAT', 'slope') })],
      }),
    ],
    nodes: [
      node('local.Leak', 'x', 'h', { slope: 0.25 }),
      node('Constant', [], 'k', { value: ones(2) }),
      node('Mul', ['h', 'k'], 'y'),
    ],
  }),
  ofMatrix({
    sparseInitializer: [sparse],
    nodes: [node('MatMul', ['x', 'w'], 'h'), node('RandomUniformLike', 'h', 'r'), node('Add', ['h', 'r'], 'y')],
  }),
  ofMatrix({
    weights: { w: externalWeight('float32', [2], { location: 'stored.bin', offset: 0 }) },
    nodes: [node('Add', ['x', 'w'], 'y')],
  }),
  ofMatrix({
    opset: 9,
    irVersion: 3,
    nodes: [
      node('Pad', 'x', 'p', { pads: [0, 1, 0, 1] }),
      node('Slice', 'p', 's', { starts: [1], ends: [3], axes: [1] }),
      node('Unsqueeze', 's', 'u', { axes: [0] }),
      node('Softmax', 'u', 'm'),
      node('ReduceMean', 'm', 'y', { axes: [1] }),
    ],
  }),
  ofMatrix({
    opsets: { 'ai.onnx.ml': 1 },
    nodes: [
      node('ai.onnx.ml.LinearClassifier', 'x', ['label', 'scores'], {
        coefficients: [0.5, 1, 2, 3],
        intercepts: [0.5, 1],
        classlabels_ints: [0, 1],
      }),
      node('ai.onnx.ml.ZipMap', 'scores', 'y', { classlabels_int64s: [0, 1] }),
    ],
    outputs: { y: null, label: ['int64', 'n'] },
  }),
].map(model);

const oddIntegers = [0, 1, -1, 2, 3, 7, 8, 9, 16, 22, 26, 100, 2 ** 31 - 1, -(2 ** 31), 2 ** 32 + 1, 2 ** 62];
const oddNames = [
  '',
  ...words('x y w h b out go Leak slope local ai.onnx ai.onnx.ml value axis __proto__ constructor'),
  'a\0b',
];
const operatorNames = [...operators.keys()];

/** Every message in one, itself included. */
function messagesIn(message) {
  const inner = message.fields.flatMap((field) => {
    if (!field.message || !message.isSet(field)) return [];
    return field.fieldKind === 'list' ? [...message.get(field)] : [message.get(field)];
  });
  return [message, ...inner.flatMap(messagesIn)];
}

function oddField(random, field, messages) {
  if (field.message) {
    const other = random.pick(messages.filter(({ desc }) => desc === field.message));
    return reflect(
      field.message,
      other && random.chance(0.8) ? clone(field.message, other.message) : create(field.message),
    );
  }
  if (field.enum) return random.pick(field.enum.values).number;
  const integer = random.pick(oddIntegers);
  switch (field.scalar) {
    case ScalarType.STRING:
      return random.pick(field.name === 'op_type' && random.chance(0.8) ? operatorNames : oddNames);
    case ScalarType.BYTES:
      return new Uint8Array(random.pick([0, 1, 4, 8, 16])).fill(random.pick([0, 1, 255]));
    case ScalarType.INT64:
      return BigInt(integer);
    case ScalarType.UINT64:
      return BigInt(Math.abs(integer));
    default:
      return integer | 0;
  }
}

function spoiledMessages(random, bytes) {
  const proto = fromBinary(ModelProtoSchema, bytes);
  for (let left = random.pick([1, 1, 2, 3]); left > 0; left--) {
    const messages = messagesIn(reflect(ModelProtoSchema, proto));
    const message = random.pick(messages);
    const field =
      random.pick(message.fields.filter((each) => message.isSet(each) || random.chance(0.15))) ?? message.fields[0];
    const value = oddField(random, field, messages);
    if (random.chance(0.2)) message.clear(field);
    else if (field.fieldKind !== 'list') message.set(field, value);
    else {
      const list = message.get(field);
      if (list.size > 0 && random.chance(0.6)) list.set(random.integer(0, list.size - 1), value);
      else list.add(value);
    }
  }
  return toBinary(ModelProtoSchema, proto);
}

const asWeight = ({ dtype, shape, data }) => weight(dtype, shape, data);

const attributeFields = {
  int: (value) => ({ i: BigInt(value) }),
  ints: (values) => ({ ints: values.map(BigInt) }),
  float: (value) => ({ f: Number(value) }),
  floats: (values) => ({ floats: values.map(Number) }),
  string: (value) => ({ s: Buffer.from(value) }),
  strings: (values) => ({ strings: values.map((value) => Buffer.from(value)) }),
  tensor: (value) => ({ t: asWeight(value) }),
  graph: () => ({ g: branch('Neg') }),
};

/** A model of one ill-fitting node. Its first input is the function's, and the others are weights. */
function ofOneNode(random) {
  const { op, opset, inputs, attrs, outputs } = illFitting(random);
  const { domain, since, attributes } = operators
    .get(op)
    .findLast((version) => version.since <= opset && !version.deprecated);
  const attribute = Object.entries(attrs).flatMap(([name, value]) => {
    const { kind } = attributes[name];
    return value === undefined
      ? []
      : { name, type: AttributeType[kind.toUpperCase()], ...attributeFields[kind](value) };
  });
  const names = inputs.map((input, position) => (!input ? '' : position > 0 ? `w${position}` : 'x'));
  const results = Array.from({ length: outputs }, (_, position) => (position > 0 ? `y${position}` : 'y'));
  const x = inputs[0] ?? filled('float32', []);
  const bytes = model({
    opset: domain ? 21 : Math.max(random.pick([since, Math.min(opset, 21)]), 7),
    opsets: domain ? { [domain]: since } : {},
    inputs: { x: [onnxTypeNumbers[x.dtype], ...x.shape.map((size) => (random.chance(0.3) ? null : size))] },
    weights: Object.fromEntries(
      inputs.flatMap((input, position) => (input && position > 0 ? [[names[position], asWeight(input)]] : [])),
    ),
    nodes: [node(domain ? `${domain}.${op}` : op, names, results, {}, { attribute })],
    outputs: Object.fromEntries(results.map((name) => [name, null])),
  });
  return [bytes, x];
}

export function modelCase(random) {
  const [sample, matrix] = [random.pick(samples), filled('float32', [2, 2])];
  const [bytes, x] = random.either(
    () => [spoiledBytes(random, sample), matrix],
    () => [spoiledMessages(random, sample), matrix],
    () => [spoiledMessages(random, sample), matrix],
    () => ofOneNode(random),
  );
  const calling = call('f', ['x'], { outputs: { y: 'y' } });
  const uses = random.pick([
    [calling],
    [calling],
    [tape('tape', ['x']), calling, gradient('tape', ['y'], ['x'])],
    [
      { type: 'function.describe', name: 'f', values: true },
      { type: 'function.export', name: 'f' },
    ],
    [{ type: 'function.cut', from: 'f', name: 'part', outputs: ['y'] }, call('part', ['x'])],
  ]);
  const importing = importModel('f', bytes, random.chance(0.2) ? { variables: 'f/' } : {});
  return [{ path: '/v1/run', body: { commands: [put('x', x), importing, ...uses] } }];
}
