/**
 * Tells an op's output shapes before it runs, so that a gradient need not wait for them. The commonest operators have a
 * rule. The rest are remembered from the last time that they ran on the same shapes, which in a loop is nearly always.
 */
import { LRUCache } from 'lru-cache';
import { broadcastShape, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { numberOf } from '../maps.js';
import type { Graph, Node } from './graph.js';
import type { Signature } from './signatures.js';
import { broadcasting, dataDependent, isSizingPosition, reductions, shapePreserving } from './traits.js';

export interface Known {
  readonly shape: Shape | undefined;
  readonly constant: HostTensor | undefined;
}

type Inputs = readonly (Known | null)[];
type ShapeRule = (shapes: readonly Shape[], inputs: Inputs, node: Node) => Shape | undefined;

const matrixProduct: ShapeRule = ([a, b]) => {
  if (a!.length < 2 || b!.length < 2 || a!.at(-1) !== b!.at(-2)) return undefined;
  const batch = broadcastShape([a!.slice(0, -2), b!.slice(0, -2)]);
  return batch && [...batch, a!.at(-2)!, b!.at(-1)!];
};

/** Only over everything, as a loss is. */
const reduction: ShapeRule = ([data], [, axes], { attributes }) => {
  if (axes || attributes.axes || attributes.noop_with_empty_axes) return undefined;
  return attributes.keepdims === 0 ? [] : data!.map(() => 1);
};

const shapeRules = new Map<string, ShapeRule>([
  ...[...broadcasting].map((op): [string, ShapeRule] => [op, broadcastShape]),
  ...[...shapePreserving].map((op): [string, ShapeRule] => [op, ([first]) => first]),
  ...reductions.map((op): [string, ShapeRule] => [op, reduction]),
  ['MatMul', matrixProduct],
]);

const remembered = new LRUCache<string, readonly Shape[]>({
  maxSize: 2 ** 21,
  sizeCalculation: (shapes, key) => key.length + 64 * (1 + shapes.length),
});

export function predictShapes(signature: Signature, graph: Graph, inputs: Inputs): readonly Shape[] | undefined {
  const shapes = (inputs.includes(null) ? inputs.filter(Boolean) : inputs).map((input) => input!.shape);
  if (shapes.includes(undefined)) return undefined;
  const shape = shapeRules.get(signature.name)?.(shapes as Shape[], inputs, graph.nodes[0]!);
  if (shape) return [shape];
  const key = keyOf(signature, graph, inputs);
  return key === undefined ? undefined : remembered.get(key);
}

export function rememberShapes(signature: Signature, graph: Graph, inputs: Inputs, outputs: readonly Known[]): void {
  const key = keyOf(signature, graph, inputs);
  if (key === undefined) return;
  const shapes = outputs.map(({ shape }) => shape!);
  remembered.set(key, shapes);
}

/** Everything that the output shapes depend on, if all of it is known. */
function keyOf(signature: Signature, graph: Graph, inputs: Inputs): string | undefined {
  if (dataDependent.has(signature.name)) return undefined;
  let key = String(numberOf(graph));
  for (const [position, input] of inputs.entries()) {
    if (!input) continue;
    key += ` ${input.shape!.join()}`;
    if (!isSizingPosition(signature, position)) continue;
    if (!input.constant) return undefined;
    key += `=${input.constant.data.join()}`;
  }
  return key;
}
