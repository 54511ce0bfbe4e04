/** Reads ONNX's operator tests: a folder for each case, with a model and sets of inputs and expected outputs. */
import { existsSync, readdirSync, readFileSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { fromBinary } from '@bufbuild/protobuf';
import { Command } from 'commander';
import { AttributeProto_AttributeType as AttributeType, ModelProtoSchema, TensorProtoSchema } from 'onnx-buf';
import { encodeTensor } from '../dist/protocol/tensor-json.js';
import { portFromProto, tensorFromProto } from '../dist/runtime/onnx/protos.js';

const text = (bytes) => Buffer.from(bytes).toString();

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
  return whyUnholdable({ input, output });
}

function whyUnholdable({ input, output }) {
  return [...input, ...output].every(portFromProto) ? undefined : 'a type that is not one of the dtypes';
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

/** Each set's inputs and expected outputs, as maps from the graph's names. */
function readDataSets(folder, graph) {
  const readValues = (set, kind) =>
    graph[kind]
      .map(({ name }, position) => [name, join(folder, set, `${kind}_${position}.pb`)])
      .filter(([, path]) => existsSync(path))
      .map(([name, path]) => [name, tensorFromProto(fromBinary(TensorProtoSchema, readFileSync(path)))]);
  return readdirSync(folder)
    .filter((name) => name.startsWith('test_data_set'))
    .map((set) => ({ inputs: new Map(readValues(set, 'input')), outputs: new Map(readValues(set, 'output')) }));
}

/** A case as a whole model. */
export function readModelCase(folder) {
  const bytes = readFileSync(join(folder, 'model.onnx'));
  const { graph } = fromBinary(ModelProtoSchema, bytes);
  const skipped = whyUnholdable(graph);
  return skipped ? { skipped } : { bytes, dataSets: readDataSets(folder, graph) };
}

/** A case as one op. */
export function readCase(folder) {
  const { graph, opsetImport } = fromBinary(ModelProtoSchema, readFileSync(join(folder, 'model.onnx')));
  const skipped = whySkipped(graph);
  if (skipped) return { skipped };

  const [node] = graph.node;
  const initializers = new Map(graph.initializer.map((proto) => [proto.name, tensorFromProto(proto)]));
  const dataSets = readDataSets(folder, graph).map(({ inputs, outputs }) => ({
    inputs: node.input.map((name) => inputs.get(name) ?? initializers.get(name) ?? null),
    outputs: node.output.map((name) => outputs.get(name) ?? null),
  }));
  return {
    op: node.opType,
    opset: Number(opsetImport.find(({ domain }) => domain === node.domain).version),
    attrs: Object.fromEntries(node.attribute.map((given) => [given.name, attributeReaders[given.type](given)])),
    dataSets,
  };
}
