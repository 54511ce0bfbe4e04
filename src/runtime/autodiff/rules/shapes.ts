import { fromStart, larger, minus, over, plus, smaller, times, type Size, type Sizes } from '../../ops/sizes.js';
import { op, outputsOf, range, type Term } from '../../ops/term.js';
import { once, rule, zeros, type Rules } from '../rule.js';
import { positions, ungather } from './placing.js';

const reshaping = rule('nothing', ({ g, inputs: [x] }) => [() => g.reshape(x.shape)]);

function unslice(g: Term, x: Term, starts: Sizes, axes = range(starts.length), steps: number[] = []): Term {
  const shape = [...g.shape];
  const before = x.shape.map((): Size => 0);
  const after = [...before];
  let gradient = g;
  for (const [position, start] of starts.entries()) {
    const [axis, step] = [x.axis(axes[position]!), steps[position] ?? 1];
    const [size, count] = [x.shape[axis]!, shape[axis]!];
    const first = smaller(larger(fromStart(start, size), 0), step > 0 ? size : minus(size, 1));
    if (step === 1 || count === 1) {
      [before[axis], after[axis]] = [first, minus(minus(size, count), first)];
    } else {
      shape[axis] = size;
      const taken = g.constant(first, 'int64').op('Range', [plus(first, times(count, step)), step]);
      gradient = ungather(gradient, taken, axis, [...shape]);
    }
  }
  const pads = [...before, ...after];
  return pads.some(Boolean) ? gradient.op('Pad', [pads]) : gradient;
}

/** For the modes that copy elements. Padding the positions along an axis shows which element went where. */
function unpad(g: Term, x: Term, mode: string, pads: Sizes, axes = range(x.rank)): Term {
  let [gradient, shape] = [g, g.shape];
  for (const [position, given] of axes.entries()) {
    const axis = x.axis(given);
    const ends = [pads[position]!, pads[position + axes.length]!];
    if (!ends.some(Boolean)) continue;
    shape = shape.with(axis, x.shape[axis]!);
    gradient = ungather(gradient, positions(g, [shape[axis]!]).op('Pad', [ends], { mode }), axis, shape);
  }
  return gradient;
}

export const shapeRules: Rules = {
  Reshape: reshaping,
  Flatten: reshaping,
  Squeeze: reshaping,
  Unsqueeze: reshaping,

  Transpose: rule<{ perm?: number[] }>('nothing', ({ g, attributes: { perm } }) => [
    () => (perm?.length ? g.transpose(perm.map((_, axis) => perm.indexOf(axis))) : g.op('Transpose')),
  ]),

  Expand: rule('nothing', ({ g, inputs: [x] }) => [() => g.sumTo(x.shape)]),

  Tile: rule('nothing', ({ g, inputs: [x] }) => {
    if (g.size === 0) return [zeros(x)];
    const tiles = x.shape.flatMap((size, axis) => [over(g.shape[axis]!, larger(size, 1)), size]);
    return [() => g.reshape(tiles).sum(range(x.rank).map((axis) => 2 * axis))];
  }),

  Concat: rule<{ axis: number }>('nothing', ({ g, inputs, attributes: { axis } }) => {
    // The kernel passes over an empty input, whatever its other sizes are.
    const sizes = inputs.map((input) => (input.size === 0 ? 0 : input.shape.at(axis)!));
    const parts = once(() => outputsOf('Split', [g, sizes], { axis }, { outputs: sizes.length }));
    return inputs.map((input, position) => (input.size === 0 ? zeros(input) : () => parts()[position]!));
  }),

  Split: rule<{ axis: number }>('nothing', ({ cotangents, outputs, attributes: { axis } }) => {
    const partOf = (output: Term | undefined, position: number) => cotangents[position] ?? output!.filled(0);
    return [() => op('Concat', outputs.map(partOf), { axis })];
  }),

  Slice: rule<{ starts?: number[]; axes?: number[] }>(
    'nothing',
    ({ g, inputs: [x], optional: [, starts, , axes, steps], attributes }) => {
      if (g.size === 0) return [zeros(x)];
      const firsts = starts?.asSizes ?? attributes.starts!.map(Number);
      return [() => unslice(g, x, firsts, axes?.values ?? attributes.axes, steps?.values)];
    },
  ),

  Pad: rule<{ mode: string; pads?: number[] }>(
    'nothing',
    ({ g, inputs: [x], optional: [, given, value, axes], attributes }) => {
      const pads = given ?? x.constant(attributes.pads!, 'int64');
      if (attributes.mode !== 'constant') {
        return [() => unpad(g, x, attributes.mode, pads.asSizes, axes?.values), undefined, value && zeros(value)];
      }
      return [
        () => g.op('Pad', [pads.asSizes.map((size) => minus(0, size)), null, axes]),
        undefined,
        () => {
          const isBorder = x.filled(0).op('Pad', [pads, 1, axes]).cast('bool');
          return g.where(isBorder).sumTo([]).reshape(value!.shape);
        },
      ];
    },
  ),

  // Cropping and padding round their offsets the same way, so each undoes the other.
  CenterCropPad: rule('nothing', ({ g, inputs: [x] }) => [() => g.op('CenterCropPad', [x.shape])]),

  SpaceToDepth: rule<{ blocksize: number }>('nothing', ({ g, attributes: { blocksize } }) => [
    () => g.op('DepthToSpace', [], { blocksize }),
  ]),

  DepthToSpace: rule<{ blocksize: number; mode?: string }>(
    'nothing',
    ({ g, inputs: [x], attributes: { blocksize, mode } }) => {
      if (mode !== 'CRD') return [() => g.op('SpaceToDepth', [], { blocksize })];
      const [batch, channels, height, width] = x.shape as [Size, Size, Size, Size];
      const blocks = g.reshape([batch, over(channels, blocksize ** 2), height, blocksize, width, blocksize]);
      return [() => blocks.transpose([0, 1, 3, 5, 2, 4]).reshape(x.shape)];
    },
  ),

  Trilu: rule<{ upper: number }>('nothing', ({ g, optional: [, diagonal], attributes: { upper } }) => [
    () => g.op('Trilu', [diagonal], { upper }),
  ]),

  ReverseSequence: rule<{ batch_axis: number; time_axis: number }>(
    'nothing',
    ({ g, inputs: [, lengths], attributes }) => [() => g.op('ReverseSequence', [lengths], attributes)],
  ),
};
