import { fixed, larger, minus, plus } from '../../ops/sizes.js';
import { range, type Term } from '../../ops/term.js';
import { rule, zeros, type Backward, type Gradients, type Rules } from '../rule.js';
import { weightGradient } from './convolution-weights.js';
import { zeroIfEmpty } from './empty-sums.js';
import {
  convolve,
  extent,
  leadingShare,
  missImage,
  padsItself,
  padToExtent,
  spatialAxes,
  spatialShape,
  spread,
  windowsOf,
  type WindowAttributes,
  type Windows,
} from './windows.js';

interface ConvAttributes extends WindowAttributes {
  group: number;
  output_padding?: readonly number[];
  output_shape?: readonly number[];
}

/** Adds the bias's gradient. The others are zero where there are no products to sum, and kernels would refuse. */
function withBias({ g, inputs: [x, w] }: Backward<unknown>, windows: Windows, gradients: Gradients): Gradients {
  const isVoid = x.size === 0 || g.size === 0 || missImage(windows);
  return [...(isVoid ? [zeros(x), zeros(w)] : gradients), () => g.sum([0, ...spatialAxes(g)])];
}

/** ConvTranspose's image is its output. When that is given a size, the padding is whatever is left over. */
function transposedWindows({ g, inputs: [x, w], attributes }: Backward<ConvAttributes>): Windows {
  const { auto_pad, output_padding, output_shape } = attributes;
  const windows = windowsOf(spatialShape(g), spatialShape(x), spatialShape(w), attributes);
  if (!output_shape?.length && !padsItself(auto_pad)) return windows;
  return windows.map((axis, position) => {
    const total = minus(plus(extent(axis), output_padding?.[position] ?? 0), axis.size);
    return { ...axis, before: leadingShare(larger(total, 0), auto_pad) };
  });
}

/** The elements of each window, as [batch, channels, …kernel, …counts]. */
function unfold(image: Term, windows: Windows): Term {
  const interleaved = windows.reduceRight(
    (partial, { kernel, count, stride, dilation }, axis) => {
      const taps = range(fixed(kernel)).map((tap) => [tap * dilation]);
      const starts = range(fixed(count)).map((window) => window * stride);
      return partial.op('Gather', [image.constant(taps, 'int64').add(starts)], { axis: axis + 2 });
    },
    padToExtent(image, windows),
  );
  const tapAxes = windows.map((_, axis) => 2 + 2 * axis);
  return interleaved.transpose([0, 1, ...tapAxes, ...tapAxes.map((axis) => axis + 1)]);
}

export const convolutionRules: Rules = {
  Conv: rule<ConvAttributes>('others', (step) => {
    const { g, inputs, attributes } = step;
    const [x, w] = inputs;
    const windows = windowsOf(spatialShape(x), spatialShape(g), spatialShape(w), attributes);
    return withBias(step, windows, [
      () => spread(g, w, windows, attributes.group),
      () => zeroIfEmpty(weightGradient(x, g, windows, attributes.group), w.shape, [x.shape[0]!]),
    ]);
  }),

  ConvTranspose: rule<ConvAttributes>('others', (step) => {
    const { g, inputs, attributes } = step;
    const [x, w] = inputs;
    const windows = transposedWindows(step);
    return withBias(step, windows, [
      () => convolve(g, w, windows, attributes.group),
      () => zeroIfEmpty(weightGradient(g, x, windows, attributes.group), w.shape, [x.shape[0]!]),
    ]);
  }),

  Col2Im: rule<WindowAttributes>('nothing', ({ g, inputs: [columns, , blockShape], attributes }) => [
    () => {
      const sizes = spatialShape(g);
      const firsts = windowsOf(
        sizes,
        sizes.map(() => 1),
        blockShape.values,
        attributes,
      );
      const windows = firsts.map((first, axis) => {
        const padded = fixed(first.size) + fixed(first.before) + (attributes.pads?.[sizes.length + axis] ?? 0);
        return { ...first, count: Math.trunc((padded - fixed(extent(first))) / first.stride) + 1 };
      });
      return g.size === 0 || missImage(windows) ? columns.filled(0) : unfold(g, windows).reshape(columns.shape);
    },
  ]),
};
