/** Chooses the weights of an imported model that become variables. */
import type { GraphProto, NodeProto, TensorProto } from 'onnx-buf';
import { dtypeOfOnnxNumber, isFloat } from '../../protocol/dtypes.js';
import { invalid, quote } from '../../protocol/errors.js';
import { didYouMean } from '../../protocol/suggest.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { rules } from '../autodiff/rules/index.js';
import { allValueNames, namer, pruned, subgraphsOf } from '../onnx/graphs.js';
import { changed, mapSubgraphs } from '../onnx/messages.js';
import { portToProto, tensorFromProto } from '../onnx/protos.js';
import { parameterAt } from '../ops/signatures.js';
import { isSetting } from '../ops/traits.js';
import { signatureWithRule } from './derivative.js';
import { notesOn } from './notes.js';
import { pytorchConstants } from './pytorch-constants.js';

/** The graph takes the chosen weights as its last inputs. */
export function withTrainableInputs(
  given: GraphProto,
  patterns: readonly string[] | undefined,
): { graph: GraphProto; weights: Map<string, HostTensor> } {
  const graph = withoutAliases(given);
  const reached = new Set(graph.output.map(({ name }) => name));
  followGradients(graph, reached);
  const trainable = graph.initializer.filter((weight) => isFloatWeight(weight) && reached.has(weight.name));
  const constants = pytorchConstants(given);
  const chosen = patterns
    ? choose(patterns, trainable, graph.initializer)
    : trainable.filter(({ name }) => !constants.has(name));
  const weights = new Map(chosen.map((weight) => [weight.name, tensorFromProto(weight)!]));

  // A weight that is also some node's statistic or setting stays a constant there.
  const fresh = namer(allValueNames(graph));
  const frozen = new Map(chosen.map(({ name }) => [name, fresh(`${name}.frozen`)]));
  const freeze = (node: NodeProto): NodeProto => {
    const input = node.input.map((name, position) => (isSettingOf(node, position) ? (frozen.get(name) ?? name) : name));
    return mapSubgraphs(changed(node, { input }), (body) => changed(body, { node: body.node.map(freeze) }));
  };
  const result = changed(graph, {
    node: graph.node.map(freeze),
    input: [...graph.input, ...[...weights].map(([name, { dtype, shape }]) => portToProto({ name, dtype, shape }))],
    initializer: graph.initializer.map((weight) => changed(weight, { name: frozen.get(weight.name) ?? weight.name })),
  });
  return { graph: pruned(result), weights };
}

function isFloatWeight({ dataType }: TensorProto): boolean {
  const dtype = dtypeOfOnnxNumber(dataType);
  return dtype !== undefined && isFloat(dtype);
}

/** PyTorch stores equal weights once, and gives the others their names with Identity. They are trained apart. */
function withoutAliases(graph: GraphProto): GraphProto {
  const weights = new Map(graph.initializer.map((weight) => [weight.name, weight]));
  const outputs = new Set(graph.output.map(({ name }) => name));
  const node = graph.node.filter((candidate) => {
    const [source, name] = [weights.get(candidate.input[0]!), candidate.output[0]!];
    if (candidate.opType !== 'Identity' || !source || outputs.has(name) || notesOn(candidate).barrier) return true;
    weights.set(name, changed(source, { name }));
    return false;
  });
  return changed(graph, { node, initializer: [...weights.values()] });
}

function isSettingOf(node: NodeProto, position: number): boolean {
  const parameter = parameterAt(signatureWithRule(node)?.inputs ?? [], position);
  return parameter !== undefined && isSetting(node.opType, parameter.name);
}

/** Adds each value that a gradient reaches from those that are in the set. */
function followGradients({ node: nodes }: GraphProto, reached: Set<string>): void {
  for (const node of nodes.toReversed()) {
    if (!node.output.some((name) => reached.has(name)) || notesOn(node).barrier) continue;
    for (const branch of node.opType === 'If' ? subgraphsOf(node) : []) {
      for (const [position, { name }] of branch.output.entries())
        if (reached.has(node.output[position]!)) reached.add(name);
      followGradients(branch, reached);
    }
    if (node.opType === 'SequenceAt' || node.opType === 'SplitToSequence') reached.add(node.input[0]!);
    const signature = signatureWithRule(node);
    if (!signature || rules[signature.name]!.kind === 'flat' || castsToInteger(node)) continue;
    for (const [position, name] of node.input.entries()) {
      const parameter = parameterAt(signature.inputs, position);
      if (name && parameter && signature.types[parameter.type]!.some(isFloat) && !isSettingOf(node, position))
        reached.add(name);
    }
  }
}

function castsToInteger({ opType, attribute }: NodeProto): boolean {
  const dtype =
    opType === 'Cast' ? dtypeOfOnnxNumber(Number(attribute.find(({ name }) => name === 'to')?.i)) : undefined;
  return dtype !== undefined && !isFloat(dtype);
}

function choose(
  patterns: readonly string[],
  trainable: readonly TensorProto[],
  all: readonly TensorProto[],
): TensorProto[] {
  const chosen = new Set<TensorProto>();
  for (const pattern of patterns) {
    const matching = trainable.filter(({ name }) => matches(name, pattern));
    for (const weight of matching) chosen.add(weight);
    if (matching.length > 0) continue;
    const constant = all.find(({ name }) => matches(name, pattern));
    if (constant)
      throw invalid(`"trainable" has ${quote(pattern)}, but the weight ${quote(constant.name)} has no gradient.`);
    const names = trainable.map(({ name }) => name);
    throw invalid(`"trainable" has ${quote(pattern)}, which matches no weight.${didYouMean(pattern, names)}`);
  }
  return trainable.filter((weight) => chosen.has(weight));
}

/** `*` stands for any text. A regular expression could be made to backtrack for hours. */
function matches(name: string, pattern: string): boolean {
  const [first, ...rest] = pattern.split('*') as [string, ...string[]];
  const last = rest.pop();
  if (last === undefined || !name.startsWith(first)) return name === pattern;
  let from = first.length;
  for (const part of rest) {
    const start = name.indexOf(part, from);
    if (start < 0) return false;
    from = start + part.length;
  }
  return name.slice(from).endsWith(last);
}
