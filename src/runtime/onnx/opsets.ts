/** Which opsets a graph may declare. */
import { TensorProto_DataType as DataType, type NodeProto } from 'onnx-buf';
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import { didYouMean } from '../../protocol/suggest.js';
import { highestOpsetWithKernel } from '../ops/lowering/kernels.js';
import { defaultOpset, operators, parameterAt, type Signature } from '../ops/signatures.js';
import { allNodes } from './graphs.js';
import type { Opsets } from './protos.js';

/** Every operator of this opset takes its newest inputs and attributes, and nearly all have kernels. */
const usualOpsets: Readonly<Record<string, number>> = { '': 21, 'ai.onnx.ml': 4 };
const highestOpsets: Readonly<Record<string, number>> = { '': defaultOpset, 'ai.onnx.ml': 5 };

/** The element types that came after the usual opset. */
const opsetsOfTypes = new Map<number, number>([
  [DataType.FLOAT4E2M1, 23],
  [DataType.FLOAT8E8M0, 24],
  [DataType.UINT2, 25],
  [DataType.INT2, 25],
]);

const typeAttributes = new Set(['to', 'output_dtype']);

/** ONNX Runtime's own domains. It also keeps a few operators in the default one that ONNX does not define. */
const runtimeDomains = /^com\.(microsoft(\.nchwc)?|ms\.internal\.nhwc)$/;
const runtimeOperators = new Set([
  ...['Affine', 'Crop', 'DynamicSlice', 'ImageScaler', 'ParametricSoftplus', 'Scale', 'ScaledTanh'],
  'SimplifiedLayerNormalization',
]);

function formsOf({ opType, domain }: NodeProto): readonly Signature[] {
  const forms = operators.get(opType);
  return forms?.[0]!.domain === domain ? forms : [];
}

/** The version of a node's operator that the opsets select, if ONNX defines one. */
export function formAt(node: NodeProto, opsets: Opsets): Signature | undefined {
  const opset = opsets.get(node.domain) ?? 0;
  return formsOf(node).findLast(({ since }) => since <= opset);
}

/** Names an operator or an opset that cannot run. Returns the default domain's opset, and those of the domains in use. */
export function checkOpsets(nodes: readonly NodeProto[], declared: Opsets): Opsets {
  const used = new Map([['', declared.get('') ?? usualOpsets['']!]]);
  for (const node of allNodes(nodes)) {
    const { name, opType, domain } = node;
    const isKnown = formsOf(node).length > 0 && domain in highestOpsets;
    if (!isKnown && !runtimeDomains.test(domain) && !(domain === '' && runtimeOperators.has(opType))) {
      const detail = domain ? ` of the domain ${quote(domain)}.` : `.${didYouMean(opType, operators.keys())}`;
      const message = `The node ${quote(name)} has the unknown operator ${quote(opType)}${detail}`;
      throw new EagerError('UNIMPLEMENTED', message, { reason: 'OPERATOR_UNKNOWN' });
    }
    // ONNX Runtime takes its newest opset for a domain that is not declared, but no export would be valid.
    const opset = declared.get(domain) ?? (declared.size > 0 ? (usualOpsets[domain] ?? 1) : undefined);
    if (opset === undefined) throw invalid('The model declares no opset, so it is truncated or invalid.');
    used.set(domain, opset);
  }
  for (const [domain, opset] of used) {
    const highest = highestOpsets[domain] ?? 1;
    if (opset >= 1 && opset <= highest) continue;
    const which = `opset ${opset}${domain && ` of ${quote(domain)}`}`;
    throw new EagerError('UNIMPLEMENTED', `The model has ${which}. Export it with one from 1 to ${highest}.`);
  }
  return used;
}

function lowestOpsetFor(node: NodeProto): number {
  const fits = ({ attributes, inputs }: Signature): boolean =>
    node.attribute.every(({ name }) => name in attributes) &&
    node.input.every((name, position) => !name || parameterAt(inputs, position));
  const types = node.attribute.map(({ name, t, i }) => t?.dataType ?? (typeAttributes.has(name) ? Number(i) : 0));
  return Math.max(formsOf(node).find(fits)?.since ?? 1, lowestOpsetWith(types));
}

function lowestOpsetWith(elementTypes: readonly number[]): number {
  return elementTypes.reduce((lowest, type) => Math.max(lowest, opsetsOfTypes.get(type) ?? 1), 1);
}

/**
 * For nodes in their newest forms: the lowest opsets, from the usual ones up, at which all are valid and can run.
 * `elementTypes` are those of the graph's inputs and weights.
 */
export function opsetsFor(nodes: readonly NodeProto[], elementTypes: readonly number[] = []): Map<string, number> {
  const all = allNodes(nodes);
  const opsets = new Map([['', Math.max(usualOpsets['']!, lowestOpsetWith(elementTypes))]]);
  const raisedBy = new Map<string, string>();
  for (const node of all) {
    const { domain, opType } = node;
    const soFar = opsets.get(domain) ?? usualOpsets[domain] ?? 1;
    const needed = lowestOpsetFor(node);
    opsets.set(domain, Math.max(soFar, needed));
    if (needed > soFar) raisedBy.set(domain, opType);
  }
  for (const node of all) {
    const [opset, highest] = [opsets.get(node.domain)!, highestOpsetWithKernel(formsOf(node))];
    if (opset <= highest) continue;
    const culprit = raisedBy.get(node.domain) ?? 'a weight';
    const message = `${node.opType} runs only up to opset ${highest}, so it cannot share a function with ${culprit}, which needs opset ${opset}.`;
    throw new EagerError('UNIMPLEMENTED', message, { reason: 'KERNEL_MISSING' });
  }
  return opsets;
}
