/** The activations that RNN, GRU and LSTM name in their attributes. */
import { EagerError, quote } from '../../../protocol/errors.js';
import type { Term } from '../../ops/term.js';

export type Activation = (x: Term) => Term;

export interface ActivationAttributes {
  activation_alpha?: readonly number[];
  activation_beta?: readonly number[];
}

/** Takes the next of the given values, or else a default. */
type Parameter = (fallback: number) => number;

const operator =
  (name: string, attributes = {}): Activation =>
  (x) =>
    x.op(name, [], attributes);

const affine =
  (alpha: number, beta: number): Activation =>
  (x) =>
    x.mul(alpha).add(beta);

const scaledTanh =
  (alpha: number, beta: number): Activation =>
  (x) =>
    x.mul(beta).op('Tanh').mul(alpha);

/** The defaults are ONNX Runtime's, whose threshold is 0 where the operator ThresholdedRelu has 1. */
const activations: Readonly<Record<string, (alpha: Parameter, beta: Parameter) => Activation>> = {
  affine: (alpha, beta) => affine(alpha(0), beta(0)),
  elu: (alpha) => operator('Elu', { alpha: alpha(1) }),
  hardsigmoid: (alpha, beta) => operator('HardSigmoid', { alpha: alpha(0.2), beta: beta(0.5) }),
  leakyrelu: (alpha) => operator('LeakyRelu', { alpha: alpha(0.01) }),
  relu: () => operator('Relu'),
  scaledtanh: (alpha, beta) => scaledTanh(alpha(0), beta(0)),
  sigmoid: () => operator('Sigmoid'),
  softplus: () => operator('Softplus'),
  softsign: () => operator('Softsign'),
  tanh: () => operator('Tanh'),
  thresholdedrelu: (alpha) => operator('ThresholdedRelu', { alpha: alpha(0) }),
};

function inTurn(values: readonly number[] = []): Parameter {
  let taken = 0;
  return (fallback) => values[taken++] ?? fallback;
}

/** The alphas and betas go in order to the activations that have one. */
export function activationsNamed(names: readonly string[], attributes: ActivationAttributes): Activation[] {
  const [alpha, beta] = [inTurn(attributes.activation_alpha), inTurn(attributes.activation_beta)];
  return names.map((name) => {
    const activation = activations[name.toLowerCase()];
    if (!activation) throw new EagerError('UNIMPLEMENTED', `There is no gradient for the activation ${quote(name)}.`);
    return activation(alpha, beta);
  });
}
