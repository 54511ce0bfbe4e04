import { referenceLosses } from './network.js';

const network = { batch: 64, inputs: 784, hidden: 128, classes: 10, learningRate: 0.05 };

const training = { ...network, losses: referenceLosses(network, 20), tolerance: 1e-5 };

/**
 * The timed workloads. Every system gets these sizes, and runs those that its file in systems/ has a function for.
 * `targets` are the least speeds that eagerd must reach, as multiples of each peer's. Times are divided by `ops`.
 */
export const workloads = {
  roundtrip: {
    summary: 'add two resident 2×2 tensors, read the result',
    targets: { tensorflow: 4, pytorch: 1 },
  },
  chain: {
    summary: '1,000 dependent 2×2 adds, each releasing the last, one read; per op',
    ops: 1000,
    targets: { tensorflow: 25, pytorch: 1 },
  },
  matmul: {
    summary: '1024×1024 float32, resident, read one scalar',
    size: 1024,
    targets: { tensorflow: 0.8 },
  },
  transfer: {
    summary: '16 MiB up and back down',
    bytes: 16 * 2 ** 20,
    targets: { tensorflow: 1 },
  },
  step: {
    summary: 'one SGD step of a 784-128-10 ReLU network on a resident batch of 64, op by op with a tape, read the loss',
    ...training,
    targets: { tensorflow: 12 },
  },
  traced: {
    summary: 'the same step as one function, made by jit or tf.function',
    ...training,
    targets: { tensorflow: 2.5 },
  },
};
