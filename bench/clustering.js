/** What clustering costs where it cannot help, and what it gains where it can. */
import assert from 'node:assert/strict';
import { connect } from 'eagerd/client';
import { median } from './compare.js';
import { implementations } from './systems/eagerd.js';
import { timeInTurns } from './timing.js';
import { workloads } from './workloads.js';

const programLength = 200;
const starts = Array.from({ length: 8 }, (_, slot) => [1, -2, 3, -5].map((value) => value * (slot + 1) + slot));

/** These keep whole numbers whole, so a program's result is exact. */
const operators = Object.entries({
  add: (left, right) => left + right,
  sub: (left, right) => left - right,
  max: (left, right) => Math.max(left, right),
  min: (left, right) => Math.min(left, right),
  neg: (value) => -value,
  abs: (value) => Math.abs(value),
});

const variadic = new Set(['max', 'min']);

export async function measureClustering(url) {
  const sessions = await Promise.all([true, false].map((clustering) => connect(url, { clustering })));
  async function onAgainstOff(name, make, ops = 1) {
    const [seconds, baselineSeconds] = (await timeInTurns(sessions.map(make))).map((rounds) => median(rounds) / ops);
    return { name: `${name}: clustering on / off`, seconds, baselineSeconds };
  }

  const rows = [{ ...(await onAgainstOff('ops that never repeat', randomPrograms, programLength)), target: 1.1 }];
  for (const name of ['chain', 'step']) {
    const sizes = workloads[name];
    rows.push(await onAgainstOff(name, (session) => implementations[name](session, sizes), sizes.ops));
  }
  for (const session of sessions) await session.sync().finally(() => session.close());
  return rows;
}

/** Each run sends a new program without waiting, and reads once. Every op replaces an input, so the result needs them all. */
function randomPrograms(session) {
  const below = seededIntegers(1);
  const newProgram = () =>
    Array.from({ length: programLength }, () => {
      const [name, compute] = operators[below(operators.length)];
      return { name, compute, slots: Array.from({ length: compute.length }, () => below(starts.length)) };
    });
  const resident = starts.map((values) => session.tensor(Float32Array.from(values)));
  let program = newProgram();

  function run(scope) {
    const tensors = [...resident];
    for (const { name, slots } of program) {
      const [slot] = slots;
      const replaced = tensors[slot];
      const inputs = slots.map((each) => tensors[each]);
      tensors[slot] = variadic.has(name) ? scope[name](inputs) : scope[name](...inputs);
      if (replaced !== resident[slot]) replaced.release();
    }
    return scope.concat(tensors, { axis: 0 }).toArray();
  }

  function check(result) {
    const values = [...starts];
    for (const { compute, slots } of program) {
      values[slots[0]] = starts[0].map((_, at) => Math.fround(compute(...slots.map((slot) => values[slot][at]))));
    }
    // Adding zero makes the two zeros alike.
    const [found, expected] = [result, values.flat()].map((list) => list.map((value) => value + 0));
    assert.deepEqual(found, expected, 'eagerd gave a wrong result.');
    program = newProgram();
  }
  return { run: () => session.scope(run), check };
}

/** Park and Miller's generator, whose period is far longer than a benchmark. */
function seededIntegers(seed) {
  const modulus = 2 ** 31 - 1;
  let state = seed;
  return (limit) => Math.floor(((state = (state * 48271) % modulus) / modulus) * limit);
}
