/** What ONNX Runtime may not do with a graph, because it would get a wrong result. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { onnxTypeNumbers } from '../../protocol/dtypes.js';
import type { Precautions } from '../engine/wire.js';
import { subgraphsOf } from '../onnx/graphs.js';
import { attributesFromProto, portFromProto } from '../onnx/protos.js';
import { racesOnThreads } from '../ops/traits.js';
import { guardsForCalls } from './model-guards.js';
import type { Model } from './model.js';

const normalizationFusions = ['LayerNormFusionL1', 'LayerNormFusionL2', 'SimplifiedLayerNormFusion'];

export function precautionsFor({ proto, graph, isTraced }: Model): Precautions {
  const graphs = withSubgraphs(graph);
  const nodes = graphs.flatMap(({ node }) => node);
  const named = (op: string): NodeProto[] => nodes.filter(({ opType }) => opType === op);

  // The first refuses most dtypes, and the second changes what overflows.
  const skippedFusions = ['FuseReluClip', 'DivMulFusion'];
  // It takes a border of zeros for the pool's own padding, which never wins.
  if (named('MaxPool').length > 0) skippedFusions.push('Pad_Fusion');
  // It moves a Transpose past these as if they had no axes.
  const hasAxes = (node: NodeProto) => (node.opType === 'Pad' ? node.input[3] : 'axes' in attributesFromProto(node));
  if ([...named('Pad'), ...named('Resize')].some(hasAxes))
    skippedFusions.push('TransposeOptimizer', 'TransposeOptimizer_CPUExecutionProvider');
  // It forgets the Transpose in a product with a vector. A trace writes such a product another way.
  if (!isTraced && mayTransposeForVector(graphs)) skippedFusions.push('MatmulTransposeFusion');
  // These keep a factor or an epsilon as a float32 attribute, and take 1e-5 for an epsilon that is not a constant.
  if (graphs.some(hasFloat64)) skippedFusions.push('MatMulScaleFusion', ...normalizationFusions);
  else {
    const weights = graphs.flatMap(({ initializer }) => initializer.map(({ name }) => name));
    const constants = new Set([...weights, ...named('Constant').flatMap(({ output }) => output)]);
    const rooted = new Set(named('Sqrt').flatMap(({ input }) => input));
    const hasOpenEpsilon = ({ input, output }: NodeProto) => rooted.has(output[0]!) && !constants.has(input[1]!);
    if (named('Add').some(hasOpenEpsilon)) skippedFusions.push(...normalizationFusions);
  }

  // One thread slows the whole function, and ONNX allows an index to be given twice only where there is a reduction.
  const reduces = (node: NodeProto) => (attributesFromProto(node).reduction ?? 'none') !== 'none';
  const serial = nodes.some((node) => racesOnThreads(node.opType) && reduces(node));
  return { serial, skippedFusions, guards: guardsForCalls(proto) };
}

function withSubgraphs(graph: GraphProto): GraphProto[] {
  return [graph, ...graph.node.flatMap(subgraphsOf).flatMap(withSubgraphs)];
}

function mayTransposeForVector(graphs: readonly GraphProto[]): boolean {
  const nodes = graphs.flatMap(({ node }) => node);
  const transposed = new Set(nodes.flatMap(({ opType, output }) => (opType === 'Transpose' ? output : [])));
  const matrices = new Set(
    graphs.flatMap(({ initializer, input }) => [
      ...initializer.flatMap(({ name, dims }) => (dims.length > 1 ? name : [])),
      ...input.flatMap((info) => ((portFromProto(info)?.shape?.length ?? 0) > 1 ? info.name : [])),
    ]),
  );
  return nodes.some(
    ({ opType, input: [left, right] }) =>
      opType === 'MatMul' && transposed.has(left!) && !transposed.has(right!) && !matrices.has(right!),
  );
}

function hasFloat64({ input, initializer, node }: GraphProto): boolean {
  const { float64 } = onnxTypeNumbers;
  return (
    input.some((info) => portFromProto(info)?.dtype === 'float64') ||
    initializer.some(({ dataType }) => dataType === float64) ||
    node.some(({ attribute }) =>
      attribute.some(({ name, i, t }) => (name === 'to' ? Number(i) : t?.dataType) === float64),
    )
  );
}
