import { op, type Term } from '../../ops/term.js';
import { composite, flat, once, rule, zeros, type Rule, type Rules } from '../rule.js';
import { activationRules } from './activations.js';
import { positions } from './placing.js';
import { unaryRules } from './unary.js';
import { widened } from './widened.js';

/** Inputs that tie share the cotangent evenly. */
const extreme: Rule = rule('everything', ({ g, y, inputs }) => {
  const wins = inputs.map((input) => input.op('Equal', [y]));
  const winners = wins.map((won) => won.cast(g.dtype)).reduce((count, won) => count.add(won));
  const share = g.div(winners);
  return inputs.map((input, position) => () => share.where(wins[position]!).sumTo(input.shape));
});

const asScalar = (x: Term): Term => (x.rank === 0 ? x : x.reshape([]));

/** For an input that is one number, which a caller may give in any rank. */
const total = (g: Term, input: Term): Term => g.sumTo([]).reshape(input.shape).cast(input.dtype);

const flatOperators = `Bernoulli Binarizer Ceil EyeLike Floor Hardmax LabelEncoder MelWeightMatrix OneHotEncoder
  RandomNormalLike RandomUniformLike Round Sign`.split(/\s+/);

export const elementwiseRules: Rules = {
  ...activationRules,
  ...unaryRules,
  ...Object.fromEntries(flatOperators.map((name) => [name, flat])),

  Identity: rule('nothing', ({ g }) => [() => g]),
  // The only float of a float's width is itself.
  BitCast: rule('nothing', ({ g }) => [() => g]),
  Cast: rule('nothing', ({ g, inputs: [x] }) => [() => g.cast(x.dtype)]),
  CastLike: rule('nothing', ({ g, inputs: [x, like] }) => [() => g.cast(x.dtype), zeros(like)]),

  Add: rule('nothing', ({ g, inputs: [a, b] }) => [() => g.sumTo(a.shape), () => g.sumTo(b.shape)]),
  Sub: rule('nothing', ({ g, inputs: [a, b] }) => [() => g.sumTo(a.shape), () => g.sumTo(b.shape).neg()]),
  Mul: rule('others', ({ g, inputs: [a, b] }) => [() => g.mul(b).sumTo(a.shape), () => g.mul(a).sumTo(b.shape)]),
  Div: rule('inputs', ({ g, inputs: [a, b] }) => {
    const scaled = g.div(b);
    return [() => scaled.sumTo(a.shape), () => scaled.mul(a.div(b)).sumTo(b.shape).neg()];
  }),

  // The quotient comes from the remainder, since a / b can round up to a whole number that the kernel did not reach.
  Mod: rule('everything', ({ g, y, inputs: [a, b] }) => [
    () => g.sumTo(a.shape),
    () => g.mul(y.sub(a).div(b).op('Round')).sumTo(b.shape),
  ]),

  Pow: rule('inputs', ({ g, inputs: [base, exponent] }) => {
    const x = widened(base);
    const n = exponent.cast(x.dtype);
    const finish = (slope: Term, input: Term) => widened(g).mul(slope).sumTo(input.shape).cast(input.dtype);
    return [
      () => {
        // x⁰ is constant even at 0, where the formula would give 0 × ∞.
        const safe = op('Where', [x.op('Equal', [0]).op('And', [n.op('Equal', [0])]), 1, x]);
        return finish(safe.op('Pow', [n.sub(1)]).mul(n), base);
      },
      () => {
        // A base that is not positive has no logarithm, and gives the exponent no gradient.
        const safe = op('Where', [x.op('LessOrEqual', [0]), 1, x]);
        return finish(safe.op('Pow', [n]).mul(safe.op('Log')), exponent);
      },
    ];
  }),

  Sum: rule('nothing', ({ g, inputs }) => inputs.map((input) => () => g.sumTo(input.shape))),
  Mean: rule('nothing', ({ g, inputs }) => {
    const share = g.div(inputs.length);
    return inputs.map((input) => () => share.sumTo(input.shape));
  }),
  Max: extreme,
  Min: extreme,

  Where: rule('nothing', ({ g, inputs: [condition, a, b] }) => [
    undefined,
    () => g.where(condition).sumTo(a.shape),
    () => op('Where', [condition, 0, g]).sumTo(b.shape),
  ]),

  // The upper bound is applied last, so it wins when the two cross. A value on a bound keeps its gradient.
  Clip: rule<{ min?: number; max?: number }>('inputs', ({ g, inputs: [x], optional, attributes }) => {
    const [least, most] = [attributes.min, attributes.max].map((attribute, side) => {
      const bound = optional[side + 1];
      if (bound) return asScalar(bound);
      return attribute === undefined ? undefined : x.constant(attribute, 'float32').cast(x.dtype);
    });
    const isBelow = least && x.op('Less', [least]);
    const isAbove = most && (least ? x.op('Max', [least]) : x).op('Greater', [most]);
    const uncapped = once(() => (isAbove ? op('Where', [isAbove, 0, g]) : g));
    return [
      () => (isBelow ? op('Where', [isBelow, 0, uncapped()]) : uncapped()),
      () => total(uncapped().where(isBelow!), optional[1]!),
      () => total(g.where(isAbove!), optional[2]!),
    ];
  }),

  // The mask is held fixed, so the ratio acts only through the scale of what is kept.
  Dropout: rule('inputs', ({ g, inputs: [x], optional: [, ratio, training], outputs: [, mask] }) => {
    if (!training) return [() => g, ratio && zeros(ratio)];
    const cotangent = widened(g);
    const asked = ratio ? ratio.cast(cotangent.dtype) : cotangent.constant(0.5);
    const kept = asScalar(asked.where(training)).subFrom(1);
    const gradient = cotangent.mul(mask!.cast(cotangent.dtype)).div(kept);
    return [
      () => gradient.cast(x.dtype),
      () => total(gradient.mul(widened(x)).sumTo([]).div(kept).where(training), ratio!),
    ];
  }),

  Range: rule('nothing', ({ g, inputs: [start, limit, delta] }) => [
    () => total(g, start),
    zeros(limit),
    () => total(g.mul(positions(g, g.shape).cast(g.dtype)), delta),
  ]),

  // Only the scale is a float. It spreads the input's range, stretched to include zero, over 255 steps.
  DynamicQuantizeLinear: composite(({ inputs: [x] }) => {
    const [least, most] = ['Min', 'Max'].map((end) => x.op(`Reduce${end}`, [], { keepdims: 0 }).op(end, [0]));
    return [undefined, most!.sub(least!).div(255), undefined];
  }),
};
