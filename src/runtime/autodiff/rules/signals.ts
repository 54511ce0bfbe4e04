/** Fourier transforms. A signal's last axis holds its real part, and its imaginary part if it has one. */
import { fixed, minus, plus } from '../../ops/sizes.js';
import { range, type Term } from '../../ops/term.js';
import { composite, rule, type Rules } from '../rule.js';
import { positions } from './placing.js';

/** Cuts an axis, or pads it with zeros, at its end. */
function fitted(x: Term, axis: number, from: number, to: number): Term {
  if (from === to) return x;
  return to < from ? x.op('Slice', [0, to, axis]) : x.op('Pad', [[0, to - from], null, axis]);
}

/** The weight of each bin of a one-sided spectrum in a real signal of this length, as [bins, 1]. */
function binWeights(g: Term, bins: number, length: number): Term {
  // A bin stands for its mirror image as well, unless it is its own.
  if (bins === Math.floor(length / 2) + 1) {
    return g.constant(range(bins).map((bin) => [((2 * bin) % length === 0 ? 1 : 2) / length]));
  }
  // With bins to spare or too few, the kernel mirrors others than ONNX says. The first sample of an impulse tells which.
  const impulses = g.filled(0, [bins, bins]).op('EyeLike').op('Unsqueeze', [2]).mul([1, 0]);
  return impulses.op('DFT', [length], { inverse: true, onesided: true }).op('Gather', [0], { axis: 1 });
}

export const signalRules: Rules = {
  DFT: rule<{ axis?: number; inverse: number; onesided: number }>(
    'nothing',
    ({ g, inputs: [x], optional: [, dftLength, givenAxis], attributes: { inverse, onesided, ...attributes } }) => [
      () => {
        if (g.size === 0) return x.filled(0);
        const axis = x.axis(attributes.axis ?? givenAxis?.values[0] ?? -2);
        const samples = fixed(x.shape[axis]!);
        const length = onesided && !inverse ? (dftLength?.values[0] ?? samples) : fixed(g.shape[axis]!);
        // The adjoint is the opposite transform, but for its scale. It pads a one-sided cotangent with zeros.
        const opposite = g.op('DFT', [length, axis], { inverse: !inverse });
        if (inverse && onesided) {
          const spectrum = opposite.op('Gather', [positions(g, [samples]).op('Mod', [length])], { axis });
          return spectrum.mul(binWeights(g, samples, length).reshape([samples, ...range(x.rank - axis - 1).fill(1)]));
        }
        const adjoint = inverse ? opposite.div(length) : opposite.mul(length);
        return fitted(fitted(adjoint, axis, length, samples), -1, 2, fixed(x.shape.at(-1)!));
      },
    ],
  ),

  STFT: composite<{ onesided: number }>(
    ({ inputs: [signal, step], optional: [, , window, frameLength], attributes }) => {
      const length = window?.size ?? frameLength!.values[0]!;
      const starts = signal
        .constant(0, 'int64')
        .op('Range', [plus(minus(signal.shape[1]!, length), 1), step.values[0]!]);
      const indices = starts.op('Unsqueeze', [1]).add(positions(signal, [length]));
      const frames = (signal.rank === 2 ? signal.op('Unsqueeze', [2]) : signal).op('Gather', [indices], { axis: 1 });
      return [(window ? frames.mul(window.op('Unsqueeze', [1])) : frames).op('DFT', [], { ...attributes })];
    },
  ),
};
