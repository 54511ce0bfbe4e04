import { EagerError } from '../../../protocol/errors.js';
import { formatShape } from '../../../protocol/tensor.js';
import { isFixed, mayMatch, product, type Sizes } from '../../ops/sizes.js';
import { op, range, type Term } from '../../ops/term.js';
import { rule, type Backward, type Rule, type Rules } from '../rule.js';
import { widened } from './widened.js';

interface LossAttributes {
  ignore_index?: number | bigint;
  reduction: string;
}

/** OneHot takes one op fewer than a scatter, but several times as long for each score. */
const mostScoresForOneHot = 4096;

/** Before opset 13 a softmax runs over its axis and all of the later ones. */
function softmaxRule(gradient: (g: Term, y: Term, total: (term: Term) => Term) => Term): Rule {
  return rule<{ axis: number }>('outputs', ({ g, y, attributes: { axis }, opset }) => {
    const axes = opset < 13 ? range(y.rank).slice(axis) : [axis];
    return [() => gradient(g, y, (term) => term.sum(axes, { keepdims: true }))];
  });
}

/** The cotangent of each sample's unweighted loss, which is 0 for one that is ignored. A scalar stands for all. */
function sampleCotangents(
  { g, inputs: [, labels], optional, attributes }: Backward<LossAttributes>,
  classes: Term,
  kept?: Term,
): Term {
  const cotangent = widened(g);
  const classWeights = optional[2] && widened(optional[2]).op('Gather', [classes]);
  const weights = kept ? (classWeights?.where(kept) ?? kept.cast(cotangent.dtype)) : classWeights;
  const share =
    attributes.reduction === 'mean'
      ? cotangent.div(weights?.op('ReduceSum', [], { keepdims: false }) ?? labels.size)
      : cotangent;
  const weighted = classWeights ? share.mul(classWeights) : share;
  return kept ? weighted.where(kept) : weighted;
}

/** Takes 1 from each sample's score for its class. */
function minusOneHot(scores: Term, classes: Term, shape: Sizes): Term {
  const count = product(shape);
  if (isFixed(classes.shape) && typeof count === 'number' && count <= mostScoresForOneHot) {
    return scores.sub(
      classes.op('OneHot', [classes.constant(shape[1]!, 'int64'), scores.constant([0, 1])], { axis: 1 }),
    );
  }
  const updates = scores.filled(-1, shape.with(1, 1));
  return scores.op('ScatterElements', [classes.op('Unsqueeze', [1]), updates], { axis: 1, reduction: 'add' });
}

/** The gradient of a loss whose slope for each sample is `baseline` less the one-hot of its label. */
function lossGradient(step: Backward<LossAttributes>, baseline: Term): Term {
  const [scores, labels] = step.inputs;
  if (!mayMatch(labels.shape, scores.shape.toSpliced(1, 1))) {
    const shapes = `${formatShape(labels.shape)} for scores of ${formatShape(scores.shape)}`;
    throw new EagerError(
      'UNIMPLEMENTED',
      `There is no gradient unless each sample has a label. The labels are ${shapes}.`,
    );
  }
  const ignored = step.attributes.ignore_index;
  const kept = ignored === undefined ? undefined : op('Equal', [labels.cast('int64'), ignored]).op('Not');
  // An ignored label need not be a class.
  const classes = kept ? labels.where(kept) : labels;
  const samples = sampleCotangents(step, classes, kept);
  const isScalar = step.attributes.reduction !== 'none' && !kept && !step.optional[2];
  return minusOneHot(baseline, classes, scores.shape).mul(isScalar ? samples : samples.op('Unsqueeze', [1]));
}

export const lossRules: Rules = {
  Softmax: softmaxRule((g, y, total) => y.mul(g.sub(total(g.mul(y))))),

  LogSoftmax: softmaxRule((g, y, total) =>
    g.sub(
      widened(y)
        .op('Exp')
        .mul(total(widened(g)))
        .cast(g.dtype),
    ),
  ),

  NegativeLogLikelihoodLoss: rule<LossAttributes>('others', (step) => {
    const [input] = step.inputs;
    return [() => lossGradient(step, widened(input.constant(0)).expand(input.shape)).cast(input.dtype)];
  }),

  SoftmaxCrossEntropyLoss: rule<LossAttributes>('inputs', (step) => [
    () => {
      const [scores] = step.inputs;
      const probabilities = widened(scores).op('Softmax', [], { axis: 1 });
      const gradient = lossGradient(step, probabilities);
      const logarithms = step.cotangents[1] && widened(step.cotangents[1]);
      if (!logarithms) return gradient.cast(scores.dtype);
      return gradient
        .add(logarithms.sub(probabilities.mul(logarithms.sum([1], { keepdims: true }))))
        .cast(scores.dtype);
    },
  ]),
};
