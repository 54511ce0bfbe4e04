/** The sliding windows of convolutions and pools, with every way to spell their padding made explicit. */
import { fixed, isFixed, minus, over, plus, times, type Size, type Sizes } from '../../ops/sizes.js';
import { range, type Term } from '../../ops/term.js';

/** On one spatial axis, tap `k` of window `i` is at `i * stride + k * dilation - before` in the image. */
export interface Axis<Given extends Size = Size> {
  /** The image's size, and the number of windows on it. */
  readonly size: Given;
  readonly count: Given;
  readonly kernel: Given;
  readonly stride: number;
  readonly dilation: number;
  /** Negative where the windows leave out the start of the image. */
  readonly before: Given;
}

export type Windows<Given extends Size = Size> = readonly Axis<Given>[];

/** Only then can their padding be an attribute. */
export function areFixed(windows: Windows): windows is Windows<number> {
  return windows.every(({ size, count, kernel, before }) => isFixed([size, count, kernel, before]));
}

export interface WindowAttributes {
  auto_pad?: string;
  dilations?: readonly number[];
  pads?: readonly number[];
  strides?: readonly number[];
}

/** The distance from the first tap of the first window to past the last tap of the last. */
export function extent<Given extends Size>({ count, stride, kernel, dilation }: Axis<Given>): Given | number {
  return plus(times(minus(count, 1), stride), plus(times(minus(kernel, 1), dilation), 1));
}

/** How far the windows reach past the image. It is negative where they leave out its end. */
export function after<Given extends Size>(axis: Axis<Given>): Given | number {
  return minus(minus(extent(axis), axis.before), axis.size);
}

/** The padding before the image, when there is `total` to share. As in ONNX Runtime, it rounds towards zero. */
export function leadingShare(total: Size, autoPad: string | undefined): Size {
  return over(autoPad === 'SAME_UPPER' ? total : plus(total, 1), 2);
}

export function padsItself(autoPad: string | undefined): boolean {
  return autoPad === 'SAME_UPPER' || autoPad === 'SAME_LOWER';
}

/** Takes spatial shapes only. The counts are those that the engine gave, so `ceil_mode` needs no thought. */
export function windowsOf(sizes: Sizes, counts: Sizes, kernels: Sizes, attributes: WindowAttributes): Windows {
  const { auto_pad, dilations, pads, strides } = attributes;
  return sizes.map((size, axis) => {
    const kernel = kernels[axis]!;
    const stride = Number(strides?.[axis] ?? 1);
    const dilation = Number(dilations?.[axis] ?? 1);
    // ONNX Runtime leaves the dilation out of this, and lets it be negative.
    const lastStart = times(minus(over(plus(size, stride - 1), stride), 1), stride);
    const total = minus(plus(lastStart, kernel), size);
    const given = auto_pad === 'VALID' ? 0 : (pads?.[axis] ?? 0);
    const before = padsItself(auto_pad) ? leadingShare(total, auto_pad) : given;
    return { size, count: counts[axis]!, kernel, stride, dilation, before };
  });
}

/** Whether the windows are known to hold nothing but padding. */
export function missImage(windows: Windows): boolean {
  return areFixed(windows) && windows.some((axis) => extent(axis) <= axis.before || -axis.before >= axis.size);
}

export function each<Given extends Size>(windows: Windows<Given>, field: keyof Axis): (Given | number)[] {
  return windows.map((axis) => axis[field]);
}

/** The axes after the batch and the channels. */
export function spatialAxes(x: Term): number[] {
  return range(x.rank).slice(2);
}

export function spatialShape(x: Term): Sizes {
  return x.shape.slice(2);
}

export function channelsOf(x: Term): number {
  return fixed(x.shape[1]!);
}

export function swapLeadingAxes(x: Term): Term {
  return x.transpose([1, 0, ...spatialAxes(x)]);
}

function spacingOf(windows: Windows) {
  return { strides: each(windows, 'stride'), dilations: each(windows, 'dilation') };
}

/** As Pad takes them. */
function marginsOf<Given extends Size>(windows: Windows<Given>): (Given | number)[] {
  return [...each(windows, 'before'), ...windows.map(after)];
}

/** The attributes of these windows, for an image that `trim` has cut. */
function attributesOf(windows: Windows<number>) {
  const pads = marginsOf(windows).map((pad) => Math.max(pad, 0));
  return { pads, ...spacingOf(windows) };
}

/** Cuts off the edges that no window reaches, since ONNX allows no negative `pads`. */
function trim(image: Term, windows: Windows<number>): Term {
  if (windows.every((axis) => axis.before >= 0 && after(axis) >= 0)) return image;
  const starts = windows.map(({ before }) => Math.max(-before, 0));
  return image.op('Slice', [starts, windows.map((axis) => extent(axis) - axis.before), spatialAxes(image)]);
}

/** The image with exactly the elements that lie between the first tap and the last, padding included. */
export function padToExtent(image: Term, windows: Windows): Term {
  if (!areFixed(windows)) return image.op('Pad', [marginsOf(windows), null, spatialAxes(image)]);
  const { pads } = attributesOf(windows);
  const trimmed = trim(image, windows);
  return pads.some(Boolean) ? trimmed.op('Pad', [pads, null, spatialAxes(image)]) : trimmed;
}

/** Conv: the weighted sum of each window. */
export function convolve(image: Term, weight: Term, windows: Windows, group = 1): Term {
  if (!areFixed(windows)) return padToExtent(image, windows).op('Conv', [weight], { ...spacingOf(windows), group });
  return trim(image, windows).op('Conv', [weight], { ...attributesOf(windows), group });
}

/** Without strides, the elements that a window reaches are a window on the values, with its taps reversed. */
function mirror(axis: Axis<number>): Axis {
  return { ...axis, size: axis.count, count: axis.size, before: (axis.kernel - 1) * axis.dilation - axis.before };
}

function reverseTaps(weight: Term): Term {
  const axes = spatialAxes(weight);
  const [backwards, pastFirst] = [axes.map(() => -1), spatialShape(weight).map((taps) => minus(-1, taps))];
  return weight.op('Slice', [backwards, pastFirst, axes, backwards]);
}

/** The transpose of `convolve`: adds each window's value, weighted, to every element of that window. */
export function spread(values: Term, weight: Term, windows: Windows, group = 1): Term {
  if (!areFixed(windows)) {
    const padded = values.op('ConvTranspose', [weight], { ...spacingOf(windows), group });
    return padded.op('Pad', [marginsOf(windows).map((margin) => minus(0, margin)), null, spatialAxes(values)]);
  }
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
