/** The operators for which ONNX's inference gives other sizes than the kernel does. A gradient would be built on those. */
import type { NodeProto } from 'onnx-buf';
import { elementsOf } from '../../protocol/values.js';
import { padsItself, type WindowAttributes } from '../autodiff/rules/windows.js';
import type { Dimensions } from '../handle.js';
import { attributesFromProto } from '../onnx/protos.js';
import { einsumShape } from '../ops/einsum.js';
import { broadcast, freshSymbol } from './symbols.js';
import type { Traced } from './traced.js';

type Shapes = readonly (Dimensions | undefined)[];
type Operands = readonly (Traced | undefined)[];
type Correction = (
  inferred: Dimensions,
  inputs: Shapes,
  attributes: never,
  output: number,
  operands: Operands,
) => Dimensions;

/** Inference takes a symbol for 0 where it multiplies or adds sizes. */
function attention(inferred: Dimensions, [, key, value, , pastKey]: Shapes, _: object, output: number): Dimensions {
  const isKnown = (sizes: readonly (number | string | undefined)[]) => sizes.every((size) => typeof size === 'number');
  if (output === 0) return inferred.length === 3 && !isKnown([value?.[2]]) ? inferred.with(2, freshSymbol()) : inferred;
  // The keys and values so far have their length second to last, and the scores have it last.
  const lengths = pastKey ? [(output === 2 ? value : key)?.at(-2), pastKey[2]] : [key?.at(-2)];
  const known = inferred.map((size) => (size === 0 ? freshSymbol() : size));
  if (isKnown(lengths)) return known;
  const length = pastKey ? undefined : lengths[0];
  return known.with(output === 3 ? 3 : 2, length ?? freshSymbol());
}

function einsum(inferred: Dimensions, shapes: Shapes, { equation }: { equation: string }): Dimensions {
  return shapes.every((shape) => shape !== undefined)
    ? einsumShape(equation, shapes)
    : inferred.map(() => freshSymbol());
}

/** Inference stops short at an output size that is below the input's. */
function transposedConvolution(
  inferred: Dimensions,
  [image]: Shapes,
  { output_shape }: { output_shape?: number[] },
): Dimensions {
  return image && output_shape?.length ? [...inferred.slice(0, 2), ...output_shape.slice(2 - image.length)] : inferred;
}

interface PoolAttributes extends WindowAttributes {
  ceil_mode?: number;
  kernel_shape: readonly number[];
}

/** The kernel drops a last window that starts in the padding, and leaves dilation out of the padding that it works out. */
function pool(inferred: Dimensions, [image]: Shapes, attributes: PoolAttributes): Dimensions {
  const { auto_pad, ceil_mode, dilations, kernel_shape, pads, strides } = attributes;
  return inferred.map((count, position) => {
    const [size, axis] = [image?.[position], position - 2];
    if (axis < 0 || typeof size !== 'number') return count;
    const [kernel, stride] = [kernel_shape[axis]!, Number(strides?.[axis] ?? 1)];
    const given = auto_pad === 'VALID' ? [] : (pads ?? []);
    const [before = 0, after = 0] = [given[axis], given[kernel_shape.length + axis]];
    const padded = padsItself(auto_pad) ? (Math.ceil(size / stride) - 1) * stride + kernel : before + size + after;
    const steps = (padded - (kernel - 1) * Number(dilations?.[axis] ?? 1) - 1) / stride;
    if (steps < 0) return steps <= -1 ? 0 : freshSymbol();
    if (!ceil_mode) return Math.floor(steps) + 1;
    return Math.ceil(steps) + (Math.ceil(steps) * stride < before + size ? 1 : 0);
  });
}

/** The kernel multiplies by a scale in float32, where 10 times 0.7 is 7. */
function resize(
  inferred: Dimensions,
  [image]: Shapes,
  { axes }: { axes?: number[] },
  _: number,
  [, , scales]: Operands,
): Dimensions {
  if (!scales?.constant) return inferred;
  return elementsOf(scales.constant).reduce<Dimensions>((sizes, scale, position) => {
    const axis = axes?.[position] ?? position;
    const size = image?.at(axis);
    return typeof size === 'number' ? sizes.with(axis, Math.trunc(Math.fround(size * Number(scale)))) : sizes;
  }, inferred);
}

const corrections = new Map<string, Correction>([
  ['Attention', attention],
  ['AveragePool', pool],
  ['ConvTranspose', transposedConvolution],
  ['Einsum', einsum],
  ['LpPool', pool],
  ['MaxPool', pool],
  // The kernel broadcasts the input to the slope, too.
  ['PRelu', (inferred, [input, slope]) => broadcast(input, slope) ?? inferred],
  ['Resize', resize],
]);

/** `made` counts the outputs that are not skipped. */
export function corrected(
  node: NodeProto,
  operands: Operands,
  made: number,
  inferred: Dimensions | undefined,
): Dimensions | undefined {
  const correction = node.domain === '' ? corrections.get(node.opType) : undefined;
  if (!correction || !inferred) return inferred;
  const output = node.output.indexOf(node.output.filter(Boolean)[made]!);
  const shapes = operands.map((operand) => operand?.dimensions);
  return correction(inferred, shapes, attributesFromProto(node) as never, output, operands);
}
