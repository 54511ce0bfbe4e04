/** The operators of ai.onnx.ml. Most give float32, whatever their input is. */
import { EagerError } from '../../../protocol/errors.js';
import { larger, minus, product } from '../../ops/sizes.js';
import { op, type Term } from '../../ops/term.js';
import { composite, flat, rule, type Rules } from '../rule.js';

/** A vector is one example. */
function asExamples(x: Term): Term {
  const [first = 1, ...rest] = x.shape;
  return x.cast('float32').reshape(rest.length === 0 ? [1, first] : [first, product(rest)]);
}

const norms: Readonly<Record<string, (x: Term) => Term>> = {
  MAX: (x) => x.op('ReduceMax', [-1]),
  L1: (x) => x.op('ReduceL1', [-1]),
  L2: (x) => x.op('ReduceL2', [-1]),
};

/** Takes the cotangent of a model's transformed scores `y` to that of its raw ones. */
function untransformed(g: Term, y: Term, transform: string): Term {
  switch (transform) {
    case 'NONE':
      return g;
    case 'LOGISTIC':
      return g.mul(y).mul(y.subFrom(1));
    case 'SOFTMAX':
    case 'SOFTMAX_ZERO':
      return y.mul(g.sub(g.mul(y).sum([-1], { keepdims: true })));
    default:
      throw new EagerError('UNIMPLEMENTED', `A "post_transform" of ${transform} has no gradient.`);
  }
}

export const classicalRules: Rules = {
  TreeEnsemble: flat,
  TreeEnsembleClassifier: flat,
  TreeEnsembleRegressor: flat,

  // Each input is cut, or padded with zeros, to its stated width.
  FeatureVectorizer: composite<{ inputdimensions: number[] }>(({ inputs, attributes }) => {
    const parts = inputs.map(asExamples).map((part, position) => {
      const width = attributes.inputdimensions[position]!;
      return part.op('Slice', [0, width, 1]).op('Pad', [[0, 0, 0, larger(minus(width, part.shape[1]!), 0)]]);
    });
    return [op('Concat', parts, { axis: 1 })];
  }),

  Imputer: rule<{ replaced_value_float: number }>('inputs', ({ g, inputs: [x], attributes }) => [
    () => {
      const replaced = attributes.replaced_value_float;
      return g.where((Number.isNaN(replaced) ? x.op('IsNaN') : x.op('Equal', [x.constant(replaced)])).op('Not'));
    },
  ]),

  LinearRegressor: rule<{ coefficients: number[]; post_transform: string; targets: number }>(
    'outputs',
    ({ g, y, inputs: [x], attributes: { coefficients, post_transform, targets } }) => [
      () => {
        // Of the transforms, the kernel applies only PROBIT to a single score.
        const transform = targets === 1 && post_transform !== 'PROBIT' ? 'NONE' : post_transform;
        const weights = g.constant(coefficients).reshape([targets, -1]);
        return untransformed(g, y, transform).matMul(weights).reshape(x.shape);
      },
    ],
  ),

  // A row whose norm is zero passes unchanged.
  Normalizer: composite<{ norm: string }>(({ inputs: [x], attributes }) => {
    const rows = x.cast('float32');
    const norm = norms[attributes.norm]!(rows);
    return [rows.div(norm.where(norm.op('Equal', [0]).op('Not'), 1))];
  }),

  Scaler: rule<{ scale: number[] }>('nothing', ({ g, inputs: [x], attributes: { scale } }) => [
    // The kernel cycles through the scales in the order of the elements, whatever the shape.
    () => g.reshape([-1, scale.length]).mul(scale).reshape(x.shape).cast(x.dtype),
  ]),
};
