/** A model's inputs and outputs, which must be tensors that a session can hold. */
import { TensorProto_DataType as DataType, type GraphProto, type NodeProto, type ValueInfoProto } from 'onnx-buf';
import { dtypeOfOnnxNumber } from '../../protocol/dtypes.js';
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import { maximumRank } from '../../protocol/limits.js';
import { pruned } from './graphs.js';
import { changed } from './messages.js';
import { nodeProto, tensorInfo } from './protos.js';

/** Old exporters list every weight as an input too. */
export function withoutWeightInputs(graph: GraphProto): GraphProto {
  const weights = new Set(graph.initializer.map(({ name }) => name));
  return changed(graph, { input: graph.input.filter(({ name }) => !weights.has(name)) });
}

/**
 * scikit-learn's classifiers end in a ZipMap, which turns each row of probabilities into a map from the labels.
 * Such an output gives the rows instead. The graph itself comes back if it has none.
 */
export function withoutZipMaps(graph: GraphProto): GraphProto {
  const makers = new Map(graph.node.flatMap((node) => node.output.map((name) => [name, node] as const)));
  const replacements = new Map<NodeProto, NodeProto>();
  const output = graph.output.map((info) => {
    const last = makers.get(info.name);
    let source = last;
    while (source?.opType === 'Identity') source = makers.get(source.input[0]!);
    if (source?.opType !== 'ZipMap' || source.domain !== 'ai.onnx.ml') return info;
    replacements.set(last!, nodeProto('Identity', source.input, [info.name], { name: last!.name }));
    const classes = source.attribute.reduce((count, { ints, strings }) => count + ints.length + strings.length, 0);
    return tensorInfo(info.name, DataType.FLOAT, [null, classes]);
  });
  if (replacements.size === 0) return graph;
  return pruned(changed(graph, { output, node: graph.node.map((node) => replacements.get(node) ?? node) }));
}

export function checkBoundary({ input, output }: GraphProto): void {
  if (output.length === 0) throw invalid('The model has no outputs.');
  for (const info of input) checkPort('input', info);
  for (const info of output) checkPort('output', info);
}

const containers = {
  sequenceType: 'a sequence',
  mapType: 'a map',
  optionalType: 'an optional',
  sparseTensorType: 'a sparse tensor',
};

function checkPort(side: 'input' | 'output', { name, type }: ValueInfoProto): void {
  const subject = `The model's ${side} ${quote(name)}`;
  const unholdable = (what: string, remedy: string) =>
    new EagerError('UNIMPLEMENTED', `${subject} is ${what}, which works only inside a model. ${remedy}.`);
  if (!name) throw invalid(`One of the model's ${side}s has no name.`);
  const declared = type?.value;
  if (declared?.case && declared.case !== 'tensorType') {
    throw unholdable(containers[declared.case], `Export the model with plain tensors as its ${side}s`);
  }
  const { elemType, shape } = declared?.value ?? {};
  // An output's type can be inferred.
  if (!elemType && side === 'input') throw invalid(`${subject} has no element type.`);
  if (elemType && !dtypeOfOnnxNumber(elemType)) {
    throw unholdable(
      `a tensor of ${DataType[elemType]?.toLowerCase() ?? `type ${elemType}`}`,
      'Add a Cast to the model',
    );
  }
  if (shape && shape.dim.length > maximumRank) throw invalid(`${subject} has more than ${maximumRank} dimensions.`);
}
