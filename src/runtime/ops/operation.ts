/** Resolves one use of an operator into a graph of one node, and remembers it for the next time. */
import { LRUCache } from 'lru-cache';
import { invalid } from '../../protocol/errors.js';
import { stringifyJson } from '../../protocol/json-output.js';
import type { Attributes, Graph, Value } from './graph.js';
import { canLower } from './lowering/lower.js';
import type { Typed } from './operands.js';
import { formatParameters, parameterAt, requiredCount, type Signature } from './signatures.js';
import { missingKernel } from './support.js';
import { isRandom } from './traits.js';
import { bindTypes } from './type-bindings.js';

const graphs = new LRUCache<string, Graph>({ max: 4096, maxSize: 2 ** 24, sizeCalculation: (_, key) => key.length });

/** The graph's inputs are the operands that are not null, and then a random node's key. Its outputs are `wanted`. */
export function resolveOperation(
  signature: Signature,
  operands: readonly (Typed | null)[],
  attributes: Attributes,
  wanted: readonly boolean[],
): Graph {
  const values = Object.values(attributes);
  // A tensor would make too long a key.
  if (values.some((value) => typeof value === 'object' && 'data' in value)) {
    return buildGraph(signature, operands, attributes, wanted);
  }
  let key = `${signature.name} ${signature.since}`;
  for (const operand of operands) key += ` ${operand?.dtype}`;
  for (const isWanted of wanted) key += isWanted ? '+' : '-';
  if (values.length > 0) key += stringifyJson(attributes);

  let graph = graphs.get(key);
  if (!graph) graphs.set(key, (graph = buildGraph(signature, operands, attributes, wanted)));
  return graph;
}

function buildGraph(
  signature: Signature,
  operands: readonly (Typed | null)[],
  attributes: Attributes,
  wanted: readonly boolean[],
): Graph {
  if (!parameterAt(signature.outputs, wanted.length - 1)) {
    const { outputs } = signature;
    throw invalid(`It has the outputs ${formatParameters(outputs)}, and ${wanted.length} were asked for.`);
  }
  const types = bindTypes(signature, operands, attributes);
  if (!canLower(signature, types, operands.length)) throw missingKernel(signature, types);

  const inputs = operands.map((operand, position) => operand && { name: `input:${position}`, dtype: operand.dtype });
  const key: Value | undefined = isRandom(signature.name, operands.length)
    ? { name: 'key', dtype: 'uint64' }
    : undefined;
  // In training mode ONNX Runtime insists on BatchNormalization's statistics, although they are optional outputs. Before
  // opset 14, listing any of them is what turns that mode on.
  const isTraining =
    signature.name === 'BatchNormalization' &&
    (attributes.training_mode ?? (signature.since < 14 && wanted.length > 1));
  const required = isTraining ? signature.outputs.length : requiredCount(signature.outputs);
  const outputs = Array.from({ length: Math.max(required, wanted.length) }, (_, position) => {
    const { type, optional } = parameterAt(signature.outputs, position)!;
    const skipped = optional && position >= required && !wanted[position];
    return skipped ? null : { name: `output:${position}`, dtype: types[type]! };
  });
  return {
    inputs: [...inputs, key].filter((input) => input != null),
    nodes: [{ op: signature.name, opset: signature.since, attributes, types, inputs, outputs, key }],
    outputs: outputs.filter((output, position): output is Value => output !== null && Boolean(wanted[position])),
  };
}
