/** Reads ONNX's operator tests: a folder for each case, with a model and sets of inputs and expected outputs. */
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { fromBinary } from '@bufbuild/protobuf';
import { Command } from 'commander';
import { AttributeProto_AttributeType as AttributeType, ModelProtoSchema, TensorProtoSchema } from 'onnx-buf';
import { dtypeOfOnnxNumber, storage } from '../dist/protocol/dtypes.js';
import { encodeTensor } from '../dist/protocol/tensor-json.js';
import { tensorFromBytes } from '../dist/protocol/tensor.js';

const text = (bytes) => Buffer.from(bytes).toString();

const valueFields = {
  float32: 'floatData',
  float64: 'doubleData',
  int64: 'int64Data',
  uint32: 'uint64Data',
  uint64: 'uint64Data',
};

function tensorFromProto(proto) {
  const [dtype, shape] = [dtypeOfOnnxNumber(proto.dataType), proto.dims.map(Number)];
  if (dtype === 'string') return { dtype, shape, data: proto.stringData.map(text) };
  if (proto.rawData.length > 0) return tensorFromBytes(dtype, shape, proto.rawData);
  const values = proto[valueFields[dtype] ?? 'int32Data'];
  return { dtype, shape, data: storage[dtype].from(dtype === 'uint32' ? values.map(Number) : values) };
}

const attributeReaders = {
  [AttributeType.INT]: ({ i }) => i,
  [AttributeType.INTS]: ({ ints }) => ints,
  [AttributeType.FLOAT]: ({ f }) => f,
  [AttributeType.FLOATS]: ({ floats }) => floats,
  [AttributeType.STRING]: ({ s }) => text(s),
  [AttributeType.STRINGS]: ({ strings }) => strings.map(text),
  [AttributeType.TENSOR]: ({ t }) => encodeTensor(tensorFromProto(t), 'base64'),
};

/** Why a model cannot be sent as one op, if it cannot. */
function whySkipped({ node, input, output }) {
  if (node.length !== 1) return 'several operators';
  if (node[0].attribute.some(({ type }) => !attributeReaders[type])) return 'a graph or a type as an attribute';
  const isTensor = ({ type: { value } }) => value.case === 'tensorType' && dtypeOfOnnxNumber(value.value.elemType);
  return [...input, ...output].every(isTensor) ? undefined : 'a type that is not one of the dtypes';
}

/** A command line that chooses cases. npm runs scripts from the project's root, and says where it was called from. */
export function caseCommand(name) {
  const fromCaller = (path) => resolve(process.env.INIT_CWD ?? '.', path);
  return new Command(name)
    .argument('<folder>', "a folder of ONNX's operator tests, or the one above it", fromCaller)
    .option('--only <file>', 'run just the cases that this file names', fromCaller);
}

export function selectedCases(command) {
  const [[given], { only }] = [command.processedArgs, command.opts()];
  const folder = existsSync(join(given, 'node')) ? join(given, 'node') : given;
  const isCase = (name) => existsSync(join(folder, name, 'model.onnx'));
  const names = only ? readFileSync(only, 'utf8').match(/\S+/g) : readdirSync(folder).filter(isCase);
  return names.map((name) => ({ name, path: join(folder, name) }));
}

export function readCase(folder) {
  const { graph, opsetImport } = fromBinary(ModelProtoSchema, readFileSync(join(folder, 'model.onnx')));
  const skipped = whySkipped(graph);
  if (skipped) return { skipped };

  const [node] = graph.node;
  const readValues = (set, kind, declared) =>
    declared
      .map(({ name }, position) => [name, join(folder, set, `${kind}_${position}.pb`)])
      .filter(([, path]) => existsSync(path))
      .map(([name, path]) => [name, tensorFromProto(fromBinary(TensorProtoSchema, readFileSync(path)))]);
  const initializers = graph.initializer.map((proto) => [proto.name, tensorFromProto(proto)]);
  const dataSets = readdirSync(folder)
    .filter((name) => name.startsWith('test_data_set'))
    .map((set) => {
      const inputs = new Map([...initializers, ...readValues(set, 'input', graph.input)]);
      const outputs = new Map(readValues(set, 'output', graph.output));
      return {
        inputs: node.input.map((name) => inputs.get(name) ?? null),
        outputs: node.output.map((name) => outputs.get(name) ?? null),
      };
    });
  return {
    op: node.opType,
    opset: Number(opsetImport.find(({ domain }) => domain === node.domain).version),
    attrs: Object.fromEntries(node.attribute.map((given) => [given.name, attributeReaders[given.type](given)])),
    dataSets,
  };
}
