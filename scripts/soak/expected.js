/** What the server should compute, in plain JavaScript. Most inputs are small integers, so that most results are exact. */
import assert from 'node:assert/strict';

export const width = 8;
export const sgd = { learningRate: 0.25, momentum: 0.5 };
const chainLength = 24;

export const vector = (random) => Float32Array.from({ length: width }, () => random.between(-50, 50));

export function expectValues(found, expected, what, tolerance = 0) {
  assert.equal(found.length, expected.length, `${what} has ${found.length} values, not ${expected.length}`);
  for (let at = 0; at < expected.length; at++) {
    if (Math.abs(found[at] - expected[at]) <= tolerance) continue;
    assert.fail(`${what} has ${found[at]} at ${at}, not ${expected[at]}`);
  }
}

/** The ops of a chain, in turn. A binary one takes the chain's second vector. */
const chainOps = [
  { op: 'Add', isBinary: true, compute: (value, other) => value + other },
  { op: 'Neg', compute: (value) => -value },
  { op: 'Max', isBinary: true, compute: Math.max },
  { op: 'Sub', isBinary: true, compute: (value, other) => value - other },
  { op: 'Abs', compute: Math.abs },
  { op: 'Sub', isBinary: true, compute: (value, other) => value - other },
];

export const chain = Array.from({ length: chainLength }, (_, at) => chainOps[at % chainOps.length]);

export const chained = (start, other) =>
  start.map((first, at) => chain.reduce((value, { compute }) => compute(value, other[at]), first));

/** From 64 KiB, where buffers begin to be freed by hand, to 4 MiB. The smaller sizes are the commoner. */
export function largeVector(random) {
  const values = new Float32Array(random.between(2 ** 14, 2 ** random.between(15, 20)));
  const offset = random.between(0, 1000);
  for (let at = 0; at < values.length; at++) values[at] = at + offset;
  return values;
}

/**
 * Weights that follow moving targets, by SGD with momentum on half their squared distance. Rounding dies away in that,
 * and one step that is lost or repeated is far above the tolerance.
 */
export class Training {
  constructor(weights, velocity = new Float64Array(width)) {
    this.weights = Float64Array.from(weights);
    this.velocity = velocity;
  }

  after(target) {
    const velocity = this.velocity.map((old, at) => sgd.momentum * old + this.weights[at] - target[at]);
    const weights = this.weights.map((old, at) => old - sgd.learningRate * velocity[at]);
    return new Training(weights, velocity);
  }

  expect(found) {
    expectValues(found, this.weights, 'the weights', 1e-3);
  }
}

/** Between its rounds a session holds the weights, their momentum and a traced step, and nothing else. */
export const holdings = { names: 3, tensors: 2, bytes: 2 * width * Float32Array.BYTES_PER_ELEMENT };
