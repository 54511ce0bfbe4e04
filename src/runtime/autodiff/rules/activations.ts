/** Activations. A rectifier has its left-hand slope at zero. */
import { op, type Term } from '../../ops/term.js';
import { rule, type Rules } from '../rule.js';
import { fromInput, fromOutput } from './unary.js';

/** Float attributes are float32 even beside a float64 input. */
const single = Math.fround;

/** The slope of a unit that is x where x is positive, and elsewhere has the slope `scale` × exp(x / `width`). */
function exponentialSlope(x: Term, scale: number, width = 1): Term {
  const isPositive = x.op('Greater', [0]);
  // The branch that is not taken must not overflow, or its own gradient would be 0 × ∞.
  const left = op('Where', [isPositive, 0, x]).div(width).op('Exp').mul(scale);
  return op('Where', [isPositive, 1, left]);
}

/** The slope of x × gate(x). */
const gatedSlope = (x: Term, gate: Term, gateSlope: Term): Term => gate.add(x.mul(gateSlope));

function geluSlope(x: Term): Term {
  const distribution = x.mul(Math.SQRT1_2).op('Erf').add(1).mul(0.5);
  const bell = x.square().mul(-0.5).op('Exp');
  return gatedSlope(x, distribution, bell.div(Math.sqrt(2 * Math.PI)));
}

function approximateGeluSlope(x: Term): Term {
  const linear = Math.sqrt(2 / Math.PI);
  const quadratic = x.square().mul(0.044715 * linear);
  const tanh = quadratic.add(linear).mul(x).op('Tanh');
  const innerSlope = quadratic.mul(3).add(linear);
  return gatedSlope(x, tanh.add(1), tanh.square().subFrom(1).mul(innerSlope)).mul(0.5);
}

export const activationRules: Rules = {
  Relu: fromOutput((g, y) => g.where(y.op('Greater', [0]))),
  LeakyRelu: fromInput<{ alpha: number }>((g, x, { alpha }) => g.where(x.op('Greater', [0]), g.mul(single(alpha)))),
  ThresholdedRelu: fromInput<{ alpha: number }>((g, x, { alpha }) => g.where(x.op('Greater', [single(alpha)]))),
  Shrink: fromInput<{ lambd: number }>((g, x, { lambd }) => g.where(x.op('Abs').op('Greater', [single(lambd)]))),
  PRelu: rule('inputs', ({ g, inputs: [x, slope] }) => {
    const isPositive = x.op('Greater', [0]);
    return [
      () => g.where(isPositive, g.mul(slope)).sumTo(x.shape),
      () => op('Where', [isPositive, 0, g.mul(x)]).sumTo(slope.shape),
    ];
  }),

  Elu: fromInput<{ alpha: number }>((g, x, { alpha }) => g.mul(exponentialSlope(x, alpha))),
  Celu: fromInput<{ alpha: number }>((g, x, { alpha }) => g.mul(exponentialSlope(x, 1, alpha))),
  Selu: fromInput<{ alpha: number; gamma: number }>((g, x, { alpha, gamma }) =>
    g.mul(exponentialSlope(x, alpha)).mul(gamma),
  ),

  Sigmoid: fromOutput((g, y) => g.mul(y).mul(y.subFrom(1))),
  Softplus: fromInput((g, x) => g.mul(x.op('Sigmoid'))),
  Softsign: fromInput((g, x) => g.div(x.op('Abs').add(1).square())),
  HardSigmoid: fromOutput<{ alpha: number }>((g, y, { alpha }) =>
    g.mul(single(alpha)).where(y.op('Greater', [0]).op('And', [y.op('Less', [1])])),
  ),

  HardSwish: fromInput((g, x) => {
    const slope = x.div(3).add(0.5);
    return g.mul(slope.where(x.op('Less', [3]), 1)).where(x.op('Greater', [-3]));
  }),
  Swish: fromInput<{ alpha: number }>((g, x, { alpha }) => {
    const scaled = x.mul(single(alpha));
    const gate = scaled.op('Sigmoid');
    return g.mul(gatedSlope(scaled, gate, gate.mul(gate.subFrom(1))));
  }),
  Gelu: fromInput<{ approximate: string }>((g, x, { approximate }) =>
    g.mul(approximate === 'tanh' ? approximateGeluSlope(x) : geluSlope(x)),
  ),
  Mish: fromInput((g, x) => {
    // This is tanh(softplus(x)), spelt without Softplus, which has no float64 kernel.
    const sigmoid = x.op('Sigmoid');
    const numerator = sigmoid.mul(sigmoid.subFrom(2));
    const gate = numerator.div(numerator.subFrom(2));
    return g.mul(gatedSlope(x, gate, gate.square().subFrom(1).mul(sigmoid)));
  }),
};
