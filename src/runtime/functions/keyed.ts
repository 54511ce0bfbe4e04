/** Makes the random nodes of an imported model draw from a key, as eager ops do. */
import type { NodeProto } from 'onnx-buf';
import { dtypeOfOnnxNumber, onnxTypeNumbers } from '../../protocol/dtypes.js';
import type { Device } from '../devices/device.js';
import type { Draws } from '../draws.js';
import { attributesFromProto, nodeProto } from '../onnx/protos.js';
import { resolveOperation } from '../ops/operation.js';
import { signatureOf } from '../ops/signatures.js';
import { isRandom } from '../ops/traits.js';
import { GraphBuilder, type Named } from './graph-builder.js';
import { inlineModel, inlineOperation, type Scope } from './inline.js';
import { Model } from './model.js';
import { describeNode } from './node-errors.js';
import type { Traced } from './traced.js';

export function isRandomNode({ opType, domain, input }: NodeProto): boolean {
  return domain === '' && isRandom(opType, input.findLastIndex(Boolean) + 1);
}

/** The same model with the key as one more input. */
export async function keyed(model: Model, device: Device, draws: Draws): Promise<Model> {
  const builder = new GraphBuilder(device);
  const values = model.inputs.map((port) => builder.inputLike(port));
  const key = builder.input('key', onnxTypeNumbers.uint64, []);

  /** A node with a seed draws the same numbers in every call. */
  const keyFor = async (seed: number | undefined): Promise<Traced> => {
    const salt = builder.constant(draws.nextKey(seed));
    if (seed !== undefined) return salt;
    const mix = nodeProto('BitwiseXor', ['key', 'salt'], ['draw']);
    return (await builder.add(mix, new Map(Object.entries({ key, salt }))))[0]!;
  };
  const draw = async (node: NodeProto, scope: Scope) => {
    const attributes = attributesFromProto(node);
    const operands = node.input.map((name) => scope.get(name));
    const fed = [
      ...operands.filter((value) => value !== undefined),
      await keyFor(attributes.seed as number | undefined),
    ];
    const typed = operands.map((operand) => (operand ? { dtype: dtypeOfOnnxNumber(operand.elementType)! } : null));
    const graph = resolveOperation(signatureOf(node.opType), typed, attributes, node.output.map(Boolean));
    const made = await inlineOperation(builder, graph, fed, { origin: describeNode(node) });
    return node.output.map((name) => (name ? made.shift() : undefined));
  };
  const replace = (node: NodeProto, scope: Scope) => (isRandomNode(node) ? draw(node, scope) : undefined);
  const { outputs, scope } = await inlineModel(builder, model, values, { replace });

  const inputs = values.map((value, position): Named => [model.inputs[position]!.name, value]);
  const results = outputs.map((value, position): Named => [model.outputs[position]!.name, value]);
  const { proto } = builder.finish(model.graph.name, [...inputs, ['key', key]], results, [...scope]);
  // It is no more to be believed about its sizes than the model that it came from.
  return new Model(proto, false);
}
