import { fixed, larger, product } from '../../ops/sizes.js';
import { op, range, type Term } from '../../ops/term.js';
import { once, rule, zeros, type Keeps, type Rule, type Rules } from '../rule.js';
import { shifted } from './placing.js';
import { widened } from './widened.js';

interface ReduceAttributes {
  axes?: number[];
  keepdims: number;
  noop_with_empty_axes?: number;
}

/** `g` and `y` broadcast against `x`, whether or not the reduction kept its dimensions. */
interface Reduced {
  g: Term;
  x: Term;
  y: () => Term;
  /** Counted from the first, in order and without repeats. A trace may compute them, and not every formula asks. */
  axes: () => number[];
}

function reduction(keeps: Keeps, formula: (reduced: Reduced) => Term): Rule {
  return rule<ReduceAttributes>(keeps, ({ g, y, inputs: [x], optional: [, given], attributes }) => {
    if (x.size === 0) return [zeros(x)];
    const axes = once(() => {
      const listed = (given?.values ?? attributes.axes ?? []).map((axis) => x.axis(axis));
      const takesAll = listed.length === 0 && !attributes.noop_with_empty_axes;
      return range(x.rank).filter((axis) => takesAll || listed.includes(axis));
    });
    // Broadcasting puts back leading axes by itself.
    const broadcasts = Boolean(attributes.keepdims) || axes().every((axis, position) => axis === position);
    const aligned = (result: Term) => (broadcasts ? result : result.op('Unsqueeze', [axes()]));
    return [() => formula({ g: aligned(g), x, y: () => aligned(y), axes })];
  });
}

/** Elements that tie share the cotangent evenly. */
const extreme = reduction('everything', ({ g, x, y, axes }) => {
  const cotangent = widened(g);
  const wins = x.op('Equal', [y()]);
  const winners = wins.cast(cotangent.dtype).sum(axes(), { keepdims: true });
  return cotangent.div(winners).cast(x.dtype).where(wins);
});

interface ScanAttributes {
  exclusive: number;
  reverse: number;
}

export const reductionRules: Rules = {
  ReduceSum: reduction('nothing', ({ g, x }) => g.expand(x.shape)),
  ReduceMean: reduction('nothing', ({ g, x, axes }) => {
    const count = larger(product(axes().map((axis) => x.shape[axis]!)), 1);
    return widened(g).div(count).cast(x.dtype).expand(x.shape);
  }),
  ReduceMax: extreme,
  ReduceMin: extreme,
  ReduceSumSquare: reduction('inputs', ({ g, x }) => g.add(g).mul(x)),
  ReduceL1: reduction('inputs', ({ g, x }) => g.mul(x.op('Sign'))),
  ReduceL2: reduction('everything', ({ g, x, y }) => {
    const norm = y();
    // Dividing by infinity makes the gradient at a norm of zero vanish, at every order.
    return g.mul(x.div(op('Where', [norm.op('Equal', [0]), 'Infinity', norm])));
  }),
  ReduceLogSum: reduction('inputs', ({ g, x, axes }) => {
    const sum = widened(x).sum(axes(), { keepdims: true });
    return widened(g).div(sum).cast(x.dtype).expand(x.shape);
  }),
  ReduceLogSumExp: reduction('everything', ({ g, x, y }) => {
    const logSum = y();
    // A row that is masked out with -∞ gets zeros, and not ∞ - ∞.
    return g.mul(x.sub(op('Where', [logSum.op('Equal', ['-Infinity']), 0, logSum])).op('Exp'));
  }),

  // The product of all the other elements, an axis at a time. Dividing the result by x would fail at a zero.
  ReduceProd: reduction('inputs', ({ g, x, axes }) => {
    let [gradient, factors] = [g, x];
    for (const axis of axes()) {
      const [before, after] = [0, 1].map((reverse) => factors.op('CumProd', [axis], { exclusive: 1, reverse }));
      gradient = gradient.mul(before!.mul(after!));
      if (axis !== axes().at(-1)) factors = factors.op('ReduceProd', [[axis]]);
    }
    return gradient;
  }),

  CumSum: rule<ScanAttributes>('nothing', ({ g, inputs: [, axis], attributes: { exclusive, reverse } }) => [
    () => g.op('CumSum', [axis], { exclusive, reverse: !reverse }),
  ]),

  // The gradient is the product before i times s[i] = g[i] + x[i+1] s[i+1]. Each pass doubles how far that recurrence
  // reaches, and nothing is divided, so zeros are no special case.
  CumProd: rule<ScanAttributes>('inputs', ({ g, inputs: [x, given], attributes: { exclusive, reverse } }) => {
    if (x.size === 0) return [zeros(x)];
    const axis = x.axis(given.values[0]!);
    const later = (value: Term, distance: number) => shifted(value, axis, reverse ? distance : -distance);
    let [sums, factors] = [widened(exclusive ? later(g, 1) : g), widened(x)];
    const before = factors.op('CumProd', [axis], { exclusive: 1, reverse });
    for (let reach = 1; reach < fixed(x.shape[axis]!); reach *= 2) {
      factors = reach === 1 ? later(factors, 1) : factors.mul(later(factors, reach / 2));
      sums = sums.add(factors.mul(later(sums, reach)));
    }
    return [() => before.mul(sums).cast(x.dtype)];
  }),
};
