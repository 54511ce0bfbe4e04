import { over, product, type Sizes } from '../../ops/sizes.js';
import { range, type Term } from '../../ops/term.js';
import { composite, once, rule, type Backward, type Gradients, type Rules } from '../rule.js';
import { widened } from './widened.js';

interface Epsilon {
  epsilon: number;
}

interface BatchAttributes extends Epsilon {
  momentum: number;
  spatial?: number;
  training_mode?: number;
}

/** The cotangents of the statistics that an operator also puts out. `inverse` is that of the deviation. */
type StatisticCotangents = Partial<Record<'mean' | 'variance' | 'inverse', Term | undefined>>;

interface Standardized {
  readonly normalized: Term;
  /** The gradient for x, given the cotangent of `normalized`. */
  backward(g: Term, statistics?: StatisticCotangents): Term;
}

const inverseDeviation = (variance: Term, epsilon: number): Term =>
  variance.add(Math.fround(epsilon)).sqrt().op('Reciprocal');

/** (x - mean) / sqrt(variance + epsilon) over `axes`. Unless it is `centered`, the mean is taken to be zero. */
function standardize(input: Term, axes: readonly number[], epsilon: number, { centered = true } = {}): Standardized {
  const average = (term: Term) => term.op('ReduceMean', [axes]);
  const center = (term: Term) => (centered ? term.sub(average(term)) : term);
  const deviations = center(widened(input));
  const inverse = inverseDeviation(average(deviations.square()), epsilon);
  const normalized = deviations.mul(inverse);
  const perElement = (term: Term) => term.cast(inverse.dtype).div(product(axes.map((axis) => input.shape[axis]!)));
  return {
    normalized,
    backward(g, statistics = {}) {
      let gradient = center(g)
        .sub(normalized.mul(average(g.mul(normalized))))
        .mul(inverse);
      if (statistics.mean) gradient = gradient.add(perElement(statistics.mean));
      if (statistics.variance) gradient = gradient.add(deviations.mul(perElement(statistics.variance).mul(2)));
      if (statistics.inverse)
        gradient = gradient.sub(normalized.mul(perElement(statistics.inverse).mul(inverse.square())));
      return gradient;
    },
  };
}

/** The shape in which a parameter broadcasts against x. */
type Layout = (parameter: Term) => Sizes;

const asGiven: Layout = (parameter) => parameter.shape;

const perChannel =
  (x: Term): Layout =>
  (parameter) => [parameter.size, ...x.shape.slice(2).fill(1)];

const laidOut = (parameter: Term, layout: Layout): Term =>
  layout === asGiven ? widened(parameter) : widened(parameter).reshape(layout(parameter));

function summedFor(parameter: Term, layout: Layout, gradient: Term): Term {
  const summed = gradient.sumTo(layout(parameter));
  return (layout === asGiven ? summed : summed.reshape(parameter.shape)).cast(parameter.dtype);
}

/** The gradients of `normalized * scale + bias`, for the inputs x, scale and bias. */
function scaledAndShifted(
  { g, inputs: [x, scale, bias] }: Backward<unknown>,
  layout: Layout,
  standardized: Standardized,
  statistics?: StatisticCotangents,
): Gradients {
  const cotangent = widened(g);
  return [
    () => standardized.backward(cotangent.mul(laidOut(scale, layout)), statistics).cast(x.dtype),
    () => summedFor(scale, layout, cotangent.mul(standardized.normalized)),
    () => summedFor(bias, layout, cotangent),
  ];
}

const axesFrom = (x: Term, axis: number): number[] => range(x.rank).slice(axis);

function batchInference(step: Backward<BatchAttributes>): Gradients {
  const { g, inputs, attributes } = step;
  const [x, scale, bias, mean, variance] = inputs as readonly [Term, Term, Term, Term, Term];
  const layout = attributes.spatial === 0 ? asGiven : perChannel(x);
  const cotangent = widened(g);
  const inverse = inverseDeviation(laidOut(variance, layout), attributes.epsilon);
  const gain = once(() => laidOut(scale, layout).mul(inverse));
  const moment = once(() => cotangent.mul(widened(x).sub(laidOut(mean, layout))).sumTo(layout(scale)));
  return [
    () => cotangent.mul(gain()).cast(x.dtype),
    () => summedFor(scale, layout, moment().mul(inverse)),
    () => summedFor(bias, layout, cotangent),
    () => summedFor(mean, layout, cotangent.mul(gain().neg())),
    () => summedFor(variance, layout, moment().mul(gain()).mul(inverse.square()).mul(-0.5)),
  ];
}

function batchTraining(step: Backward<BatchAttributes>): Gradients {
  const { inputs, cotangents, attributes } = step;
  const [x] = inputs;
  const momentum = Math.fround(attributes.momentum);
  const layout = perChannel(x);
  // Before opset 14 the batch's own mean and inverse deviation follow the running statistics.
  const [runningMean, runningVariance, mean, inverse] = cotangents
    .slice(1)
    .map((cotangent) => cotangent && laidOut(cotangent, layout));
  const blendedMean = runningMean?.mul(1 - momentum);
  const axes = range(x.rank).filter((axis) => axis !== 1);
  return [
    ...scaledAndShifted(step, layout, standardize(x, axes, attributes.epsilon), {
      mean: mean && blendedMean ? mean.add(blendedMean) : (mean ?? blendedMean),
      variance: runningVariance?.mul(1 - momentum),
      inverse,
    }),
    ...[1, 2].map((output) => () => cotangents[output]?.mul(momentum) ?? inputs[output + 2]!.filled(0)),
  ];
}

export const normalizationRules: Rules = {
  // Before opset 14, asking for more than one output is what selects training.
  BatchNormalization: rule<BatchAttributes>('inputs', (step) =>
    (step.attributes.training_mode ?? step.outputs.length > 1) ? batchTraining(step) : batchInference(step),
  ),

  InstanceNormalization: rule<Epsilon>('inputs', (step) => {
    const [x] = step.inputs;
    return scaledAndShifted(step, perChannel(x), standardize(x, axesFrom(x, 2), step.attributes.epsilon));
  }),

  GroupNormalization: rule<Epsilon & { num_groups: number }>('inputs', (step) => {
    const [x] = step.inputs;
    const { epsilon, num_groups: groups } = step.attributes;
    const [batch, channels, ...spatial] = x.shape;
    const grouped = [batch!, groups, over(channels!, groups), ...spatial];
    const inner = standardize(x.reshape(grouped), range(grouped.length).slice(2), epsilon);
    return scaledAndShifted(step, perChannel(x), {
      normalized: inner.normalized.reshape(x.shape),
      backward: (g) => inner.backward(g.reshape(grouped)).reshape(x.shape),
    });
  }),

  LayerNormalization: rule<Epsilon & { axis: number }>('inputs', (step) => {
    const [x] = step.inputs;
    const [, mean, inverse] = step.cotangents;
    const { axis, epsilon } = step.attributes;
    return scaledAndShifted(step, asGiven, standardize(x, axesFrom(x, axis), epsilon), { mean, inverse });
  }),

  RMSNormalization: rule<Epsilon & { axis: number }>('inputs', (step) => {
    const [x] = step.inputs;
    const { axis, epsilon } = step.attributes;
    return scaledAndShifted(step, asGiven, standardize(x, axesFrom(x, axis), epsilon, { centered: false }));
  }),

  // The kernel adds no epsilon, and passes over axes that x does not have.
  MeanVarianceNormalization: rule<{ axes: number[] }>('inputs', ({ g, inputs: [x], attributes }) => {
    const axes = range(x.rank).filter((axis) => attributes.axes.some((given) => x.axis(given) === axis));
    return [() => standardize(x, axes, 0).backward(widened(g)).cast(x.dtype)];
  }),

  LpNormalization: composite<{ axis: number; p: number }>(({ inputs: [input], attributes: { axis, p } }) => {
    const x = widened(input);
    const norm = x.op(p === 1 ? 'ReduceL1' : 'ReduceL2', [[axis]]);
    const isZero = norm.op('Equal', [0]);
    // A vector of zeros stays one, and gets a gradient of zeros.
    const gain = isZero
      .op('Not')
      .cast(x.dtype)
      .div(norm.add(isZero.cast(x.dtype)));
    return [x.mul(gain).cast(input.dtype)];
  }),
};
