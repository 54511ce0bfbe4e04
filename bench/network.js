/** The `step` workload's network in plain JavaScript: its first values, and the losses that every system must give. */
import assert from 'node:assert/strict';

/** systems/inputs.py makes the same values. The scales are powers of two, so that both round alike. */
export function initialValues({ batch, inputs, hidden, classes }) {
  let state = 1;
  const random = (shape, scale) => ({
    shape,
    data: new Float32Array(shape.reduce((count, size) => count * size)).map(() => {
      state = (Math.imul(state, 1_664_525) + 1_013_904_223) >>> 0;
      return (state / 2 ** 31 - 1) * scale;
    }),
  });
  return {
    images: random([batch, inputs], 1),
    labels: Array.from({ length: batch }, (_, row) => row % classes),
    parameters: [[inputs, hidden], [hidden], [hidden, classes], [classes]].map((shape) => random(shape, 1 / 16)),
  };
}

/** The loss before each of the first `count` steps, in float64 and with the derivatives written out. */
export function referenceLosses(sizes, count) {
  const { images, labels, parameters } = initialValues(sizes);
  const [firstWeights, firstBias, secondWeights, secondBias] = parameters.map(({ data }) => Float64Array.from(data));
  const examples = labels.map((_, row) => images.data.subarray(row * sizes.inputs, (row + 1) * sizes.inputs));
  const rate = sizes.learningRate / sizes.batch;

  return Array.from({ length: count }, () => {
    const passes = examples.map((image, row) => {
      const hidden = applyLayer(image, firstWeights, firstBias).map((value) => Math.max(value, 0));
      const odds = applyLayer(hidden, secondWeights, secondBias).map(Math.exp);
      const total = sum(odds);
      const logitsGradient = odds.map((value, label) => value / total - Number(label === labels[row]));
      const hiddenGradient = hidden.map((value, unit) =>
        value > 0 ? sum(logitsGradient.map((part, label) => part * secondWeights[unit * sizes.classes + label])) : 0,
      );
      return { image, hidden, hiddenGradient, logitsGradient, loss: Math.log(total / odds[labels[row]]) };
    });
    for (const { image, hidden, hiddenGradient, logitsGradient } of passes) {
      descend(firstWeights, firstBias, image, hiddenGradient, rate);
      descend(secondWeights, secondBias, hidden, logitsGradient, rate);
    }
    return sum(passes.map(({ loss }) => loss)) / sizes.batch;
  });
}

/**
 * Checks the loss of each step in turn, as systems/harness.py does. The first must be the reference's. Rounding adds up
 * after those, so a later one need only be below the loss of as many steps before.
 */
export function lossChecker({ losses, tolerance }) {
  const seen = [];
  return (loss) => {
    const step = seen.push(loss) - 1;
    const isRight =
      step < losses.length ? Math.abs(loss - losses[step]) <= tolerance : loss < seen[step - losses.length];
    assert.ok(isRight, `eagerd gave a wrong loss at step ${step}: ${loss}.`);
  };
}

const sum = (values) => values.reduce((total, value) => total + value);

function applyLayer(input, weights, bias) {
  const output = bias.slice();
  for (let row = 0; row < input.length; row++) {
    for (let column = 0; column < bias.length; column++)
      output[column] += input[row] * weights[row * bias.length + column];
  }
  return output;
}

function descend(weights, bias, input, outputGradient, rate) {
  for (let column = 0; column < bias.length; column++) bias[column] -= rate * outputGradient[column];
  for (let row = 0; row < input.length; row++) {
    const scale = rate * input[row];
    for (let column = 0; column < bias.length; column++)
      weights[row * bias.length + column] -= scale * outputGradient[column];
  }
}
