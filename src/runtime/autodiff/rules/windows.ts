/** The sliding windows of convolutions and pools, with every way to spell their padding made explicit. */
import type { Shape } from '../../../protocol/tensor.js';
import { fixed } from '../../ops/sizes.js';
import { range, type Term } from '../../ops/term.js';

/** On one spatial axis, tap `k` of window `i` is at `i * stride + k * dilation - before` in the image. */
export interface Axis {
  /** The image's size, and the number of windows on it. */
  readonly size: number;
  readonly count: number;
  readonly kernel: number;
  readonly stride: number;
  readonly dilation: number;
  /** Negative where the windows leave out the start of the image. */
  readonly before: number;
}

export type Windows = readonly Axis[];

export interface WindowAttributes {
  auto_pad?: string;
  dilations?: readonly number[];
  pads?: readonly number[];
  strides?: readonly number[];
}

/** The distance from the first tap of the first window to past the last tap of the last. */
export function extent({ count, stride, kernel, dilation }: Axis): number {
  return (count - 1) * stride + (kernel - 1) * dilation + 1;
}

/** How far the windows reach past the image. It is negative where they leave out its end. */
export function after(axis: Axis): number {
  return extent(axis) - axis.before - axis.size;
}

/** The padding before the image, when there is `total` to share. As in ONNX Runtime, it rounds towards zero. */
export function leadingShare(total: number, autoPad: string | undefined): number {
  return Math.trunc((autoPad === 'SAME_UPPER' ? total : total + 1) / 2);
}

export function padsItself(autoPad: string | undefined): boolean {
  return autoPad === 'SAME_UPPER' || autoPad === 'SAME_LOWER';
}

/** Takes spatial shapes only. The counts are those that the engine gave, so `ceil_mode` needs no thought. */
export function windowsOf(sizes: Shape, counts: Shape, kernels: Shape, attributes: WindowAttributes): Windows {
  const { auto_pad, dilations, pads, strides } = attributes;
  return sizes.map((size, axis) => {
    const [kernel, stride, dilation] = [kernels[axis]!, Number(strides?.[axis] ?? 1), Number(dilations?.[axis] ?? 1)];
    // ONNX Runtime leaves the dilation out of this, and lets it be negative.
    const total = (Math.ceil(size / stride) - 1) * stride + kernel - size;
    const given = auto_pad === 'VALID' ? 0 : (pads?.[axis] ?? 0);
    const before = padsItself(auto_pad) ? leadingShare(total, auto_pad) : given;
    return { size, count: counts[axis]!, kernel, stride, dilation, before };
  });
}

/** Whether the windows hold nothing but padding. */
export function missImage(windows: Windows): boolean {
  return windows.some((axis) => extent(axis) <= axis.before || -axis.before >= axis.size);
}

export function each(windows: Windows, field: keyof Axis): number[] {
  return windows.map((axis) => axis[field]);
}

/** The axes after the batch and the channels. */
export function spatialAxes(x: Term): number[] {
  return range(x.rank).slice(2);
}

/** The windows are worked out from these, so only the batch may be symbolic. */
export function spatialShape(x: Term): Shape {
  return x.shape.slice(2).map(fixed);
}

export function channelsOf(x: Term): number {
  return fixed(x.shape[1]!);
}

export function swapLeadingAxes(x: Term): Term {
  return x.transpose([1, 0, ...spatialAxes(x)]);
}

/** The attributes of these windows, for an image that `trim` has cut. */
function attributesOf(windows: Windows) {
  const pads = [...each(windows, 'before'), ...windows.map(after)].map((pad) => Math.max(pad, 0));
  return { pads, strides: each(windows, 'stride'), dilations: each(windows, 'dilation') };
}

/** Cuts off the edges that no window reaches, since ONNX allows no negative `pads`. */
function trim(image: Term, windows: Windows): Term {
  if (windows.every((axis) => axis.before >= 0 && after(axis) >= 0)) return image;
  const starts = windows.map(({ before }) => Math.max(-before, 0));
  return image.op('Slice', [starts, windows.map((axis) => extent(axis) - axis.before), spatialAxes(image)]);
}

/** The image with exactly the elements that lie between the first tap and the last, padding included. */
export function padToExtent(image: Term, windows: Windows): Term {
  const { pads } = attributesOf(windows);
  const trimmed = trim(image, windows);
  return pads.some(Boolean) ? trimmed.op('Pad', [pads, null, spatialAxes(image)]) : trimmed;
}

/** Conv: the weighted sum of each window. */
export function convolve(image: Term, weight: Term, windows: Windows, group = 1): Term {
  return trim(image, windows).op('Conv', [weight], { ...attributesOf(windows), group });
}

/** Without strides, the elements that a window reaches are a window on the values, with its taps reversed. */
function mirror(axis: Axis): Axis {
  return { ...axis, size: axis.count, count: axis.size, before: (axis.kernel - 1) * axis.dilation - axis.before };
}

function reverseTaps(weight: Term): Term {
  const axes = spatialAxes(weight);
  const [backwards, pastFirst] = [axes.map(() => -1), spatialShape(weight).map((taps) => -taps - 1)];
  return weight.op('Slice', [backwards, pastFirst, axes, backwards]);
}

/** The transpose of `convolve`: adds each window's value, weighted, to every element of that window. */
export function spread(values: Term, weight: Term, windows: Windows, group = 1): Term {
  // Conv has kernels of its own for depthwise and pointwise weights. On others ConvTranspose is about as fast.
  if (windows.every(({ stride }) => stride === 1)) {
    const [filters, depth] = weight.shape;
    if (depth === 1 && filters === group) return convolve(values, reverseTaps(weight), windows.map(mirror), group);
    if (group === 1 && windows.every(({ kernel }) => kernel === 1)) {
      return convolve(values, swapLeadingAxes(weight), windows.map(mirror));
    }
  }

  const unreached = windows.map((axis) => Math.max(-after(axis), 0));
  const output_padding = windows.map(({ stride }, axis) => Math.min(unreached[axis]!, stride - 1));
  const image = values.op('ConvTranspose', [weight], { ...attributesOf(windows), output_padding, group });
  const margins = [
    ...windows.map(({ before }) => Math.max(-before, 0)),
    ...unreached.map((margin, axis) => margin - output_padding[axis]!),
  ];
  return margins.some(Boolean) ? image.op('Pad', [margins, null, spatialAxes(values)]) : image;
}
