/** Applies the guards of eager ops to a model's nodes, with what its weights and declarations tell of their inputs. */
import { AttributeProto_AttributeType as AttributeType } from 'onnx-buf';
import type { GraphProto, ModelProto, NodeProto, TensorProto } from 'onnx-buf';
import { labelled, quote } from '../../protocol/errors.js';
import { elementCount } from '../../protocol/tensor.js';
import { subgraphsOf } from '../onnx/graphs.js';
import { attributesFromProto, declaredShape, opsetsOf, tensorFromProto } from '../onnx/protos.js';
import { guardReadsInputs } from '../ops/guards.js';
import { encodeGuarded, guardAsFarAsKnown, type GuardedNode, type Known } from '../ops/partial-guards.js';
import { operators, parameterAt, type Signature } from '../ops/signatures.js';
import { smallElements } from './traced.js';

type Operand = GuardedNode['operands'][number];

/** Refuses a model that no input could make safe. */
export function guardModel(proto: ModelProto): void {
  for (const { name, node, operands } of nodesOf(proto, () => true)) {
    labelled(`The node ${quote(name)}`, () => guardAsFarAsKnown(node, operands));
  }
}

/** The nodes that read the function's own inputs, and so can be checked at each call. A branch's may never run. */
export function guardsForCalls(proto: ModelProto): string {
  const nodes = nodesOf(proto, ({ opType }) => guardReadsInputs(opType));
  return encodeGuarded(nodes.filter(({ operands }) => operands.some((operand) => operand?.input !== undefined)));
}

function nodesOf(proto: ModelProto, isWanted: (node: NodeProto) => boolean): (GuardedNode & { name: string })[] {
  const opsets = opsetsOf(proto);
  const walk = (graph: GraphProto): (GuardedNode & { name: string })[] => {
    const operandOf = operandsIn(graph, graph === proto.graph);
    return graph.node.flatMap((given) => {
      const { name, opType: op, domain, input: inputs } = given;
      const opset = opsets.get(domain) ?? 0;
      const signature = operators.get(op)?.findLast((version) => version.domain === domain && version.since <= opset);
      const inner = subgraphsOf(given).flatMap(walk);
      if (!signature || !isWanted(given) || !fits(given, signature)) return inner;
      const node = { op, attributes: attributesFromProto(given) };
      return [{ name, node, operands: inputs.map(operandOf) }, ...inner];
    });
  };
  return walk(proto.graph!);
}

/** Guards rely on this much, and ONNX Runtime refuses a node without it. */
function fits({ input, attribute }: NodeProto, { inputs, attributes }: Signature): boolean {
  const kinds = new Map(attribute.map(({ name, type }) => [name, AttributeType[type].toLowerCase()]));
  return (
    inputs.every(({ optional, variadic }, position) => optional ?? variadic ?? input[position]) &&
    input.every((_, position) => parameterAt(inputs, position)) &&
    [...kinds].every(([name, kind]) => attributes[name]?.kind === kind) &&
    Object.entries(attributes).every(([name, { required }]) => !required || kinds.has(name))
  );
}

function operandsIn({ input, initializer, node }: GraphProto, isOutermost: boolean): (name: string) => Operand {
  const positions = new Map(input.map(({ name }, position) => [name, position]));
  const weights = new Map(initializer.map((tensor) => [tensor.name, tensor]));
  for (const { opType, attribute, output } of node) {
    if (opType === 'Constant' && attribute[0]?.t) weights.set(output[0]!, attribute[0].t);
  }
  return (name) => {
    if (!name) return undefined;
    const [position, weight] = [positions.get(name), weights.get(name)];
    if (position === undefined) return weight ? factsOf(weight) : {};
    return { dimensions: declaredShape(input[position]!), ...(isOutermost && { input: position }) };
  };
}

function factsOf(weight: TensorProto): Known {
  const dimensions = weight.dims.map(Number);
  return { dimensions, constant: elementCount(dimensions) <= smallElements ? tensorFromProto(weight) : undefined };
}
