/** The kinds of work. Each is one round of a caller: it draws inputs, has the caller's driver compute, and checks the result. */
import { isDeepStrictEqual } from 'node:util';
import { chained, expectValues, holdings, largeVector, vector } from './expected.js';
import { Finding } from './findings.js';

const training = (method) => async (caller) => {
  const target = vector(caller.random);
  caller.training = caller.training.after(target);
  caller.training.expect(await caller.driver[method](target));
};

/** By transport. The server decides what a trace takes, but it must be the same in every session. */
const tracedStepBytes = {};

export const work = {
  async chain({ driver, random, tally }) {
    const run = async () => {
      const [start, other] = [vector(random), vector(random)];
      expectValues(await driver.chain(start, other), chained(start, other), 'the chain');
    };
    // An engine compiles a cluster only once it has come round several times.
    for (let count = 0; count < 7; count++) await run();
    const { clusteredOps, singleOps } = await driver.profiled(run);
    tally.add('clustered ops', clusteredOps);
    tally.add('profiled ops', clusteredOps + singleOps);
  },

  async gradient({ driver, random }) {
    const [x, y] = [vector(random), vector(random)];
    const expected = x.map((value, at) => 3 * value * value * y[at]);
    expectValues(await driver.gradient(x, y), expected, 'the gradient');
  },

  step: training('step'),

  'traced step': training('tracedStep'),

  async 'served function'({ driver, random, tenant }) {
    const row = vector(random);
    expectValues(await driver.served(row), tenant.served(row), "the served function's output");
  },

  async 'large tensor'({ driver, random, tally }) {
    const [input, addend] = [largeVector(random), random.between(1, 100)];
    const expected = input.map((value) => value + addend);
    expectValues(await driver.large(input, addend), expected, 'the large tensor');
    tally.add('large bytes', 2 * input.byteLength);
  },

  /** The next step shows whether the momentum came back too. */
  async checkpoint(caller) {
    const { driver, account, training: saved } = caller;
    const uri = `checkpoints/${account.index}.safetensors`;
    await driver.save(uri);
    await work.step(caller);
    caller.training = saved;
    saved.expect(await driver.restore(uri));
  },

  async 'private queue'({ driver, random }) {
    const input = vector(random);
    const expected = input.map((value) => -value);
    expectValues(await driver.handOver(input), expected, 'the element');
  },

  /** Nobody takes an element without having given one, so no dequeue waits for ever. */
  async 'shared queue'({ driver, tenant: { queue } }) {
    await queue.enqueue((element) => driver.enqueue(element));
    await queue.dequeue(
      () => driver.dequeue(),
      (read) => read(),
    );
  },

  async 'shared variable'({ driver, random, account, tenant: { ledger } }) {
    const way = random.pick(['row', 'whole', 'step']);
    const change = { index: account.index, size: ledger.size, amount: random.between(1, 1_000_000) };
    await ledger.add(account, change.amount, () => driver.add(way, change));
    ledger.expect(account, await driver.balance(account.index));
  },

  async inventory(caller) {
    const { names, tensors, bytes, devices } = await caller.driver.describe();
    if (devices[0].incarnation !== caller.incarnation) throw tensorsLost;
    const functionBytes = bytes - devices[0].bytes;
    const isUsual = functionBytes === (tracedStepBytes[caller.transport] ??= functionBytes);
    if (isUsual && isDeepStrictEqual({ names: names.length, tensors, bytes: devices[0].bytes }, holdings)) return;
    throw new Finding('leaks', `The session holds ${tensors} tensors of ${bytes} bytes, and the names ${names}.`);
  },
};

const tensorsLost = { code: 'UNAVAILABLE', reason: 'ENGINE_DIED', message: "The session's device has restarted." };

/** These may run on other engines than the session's. */
export const sessionless = new Set(['gradient', 'served function']);

/** Every kind once, in a new order each time. */
export function* shuffledKinds(random) {
  for (;;) {
    const left = Object.keys(work);
    while (left.length > 0) yield left.splice(random.between(0, left.length - 1), 1)[0];
  }
}
