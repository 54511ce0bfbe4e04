/** Other ways to write the nodes that ONNX Runtime would get wrong. They hold in an export too. */
import type { NodeProto } from 'onnx-buf';
import { elementsOf } from '../../protocol/values.js';
import { changed } from '../onnx/messages.js';
import { attributesToProto, nodeProto } from '../onnx/protos.js';
import { int64Tensor } from '../ops/operands.js';
import { reductions } from '../ops/traits.js';
import type { GraphBuilder } from './graph-builder.js';
import type { Traced } from './traced.js';

type Operand = Traced | undefined;

/** Adds a node in place of the one that is being mended. A list stands for a constant of int64. */
type Add = (form: NodeProto, ...inputs: (Operand | readonly number[])[]) => Promise<Traced>;

/** Gives the node's output, unless the node is safe as it is. */
type Mend = (node: NodeProto, operands: readonly Operand[], add: Add) => Promise<Traced> | undefined;

const integersIn = (operand: Operand): number[] | undefined =>
  operand?.constant && elementsOf(operand.constant).map(Number);

const countedFromFirst = (axes: readonly number[], rank: number): number[] =>
  axes.map((axis) => (axis < 0 && axis >= -rank ? axis + rank : axis));

/** A Transpose that is fused into a product with a vector is forgotten. */
const vectorAsColumn: Mend = (node, [matrix, vector], add) => {
  if (vector?.dimensions?.length !== 1 || (matrix?.dimensions?.length ?? 0) < 2) return undefined;
  return add(nodeProto('Unsqueeze', [], []), vector, [-1])
    .then((column) => add(node, matrix, column))
    .then((product) => add(nodeProto('Squeeze', [], []), product, [-1]));
};

/** When a Transpose is moved past a Pad, the Pad's axes are ignored. */
const padsForEveryAxis: Mend = (node, [data, pads, filler, given], add) => {
  const [rank, listed] = [data?.dimensions?.length, integersIn(given)];
  if (!rank || !listed || pads?.dimensions?.[0] !== 2 * listed.length) return undefined;
  const axes = countedFromFirst(listed, rank);
  const places = Array.from({ length: rank }, (_, axis) => axes.indexOf(axis));
  if (places.filter((place) => place >= 0).length !== axes.length) return undefined;
  // An axis that is not listed has the place -1, where a zero is put.
  const order = [...places, ...places.map((place) => (place < 0 ? place : place + axes.length))];
  return add(nodeProto('Concat', [], [], { attribute: attributesToProto('Concat', { axis: 0 }) }), pads, [0])
    .then((withZero) => add(nodeProto('Gather', [], []), withZero, order))
    .then((all) => add(node, data, all, ...(filler ? [filler] : [])));
};

/** On an empty tensor a reduction ignores a negative axis. */
const axesFromFirst: Mend = (node, [data, given], add) => {
  const [dimensions, axes] = [data?.dimensions, integersIn(given)];
  if (!axes || !dimensions?.some((size) => typeof size === 'string' || size === 0)) return undefined;
  const counted = countedFromFirst(axes, dimensions.length);
  return counted.join() === axes.join() ? undefined : add(node, data, counted);
};

const mends = new Map([
  ['MatMul', vectorAsColumn],
  ['Pad', padsForEveryAxis],
  ...reductions.map((op) => [op, axesFromFirst] as const),
]);

/** The node's output, if it had to be added in another form. */
export function addMended(
  builder: GraphBuilder,
  node: NodeProto,
  operands: readonly Operand[],
): Promise<Traced> | undefined {
  const { name, output, metadataProps, domain, opType } = node;
  const add: Add = async (form, ...inputs) => {
    const scope = new Map<string, Traced>();
    const input = inputs.map((given, position) => {
      if (!given) return '';
      const value = 'name' in given ? given : builder.constant(int64Tensor(given));
      scope.set(`${output[0]}.${position}`, value);
      return `${output[0]}.${position}`;
    });
    return (await builder.add(changed(form, { name, input, output, metadataProps }), scope))[0]!;
  };
  return domain === '' ? mends.get(opType)?.(node, operands, add) : undefined;
}
