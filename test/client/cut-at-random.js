/** Work whose every effect would show if it were lost or repeated, through a proxy that cuts at seeded byte positions. */
import assert from 'node:assert/strict';
import { connect } from 'eagerd/client';
import { faultyProxy } from '../faulty-proxy.js';
import { randomSource } from '../gradient-check.js';

/** Returns how many connections were cut. Once the session is open, new connections go to `streamPort`. */
export async function workThroughCuts(t, port, { seed, rounds, token, streamPort = port }) {
  const [cutting, choosing] = [randomSource(seed).next, randomSource(seed + 1000).next];
  const proxy = await faultyProxy(t, port);
  const largest = 100_000;
  proxy.plan = () => {
    // As many cuts fall in the handshake and the resumption as in small messages, or in large ones.
    const position = Math.ceil([600, 6000, 16 * largest][Math.floor(3 * cutting())] * cutting());
    // Every third connection lasts, or the pauses between attempts would be most of the test's time.
    const least = proxy.connections % 3 === 0 ? 10 * largest : 0;
    return { [cutting() < 0.5 ? 'up' : 'down']: least + position, isSilent: cutting() < 0.3 };
  };

  const session = await connect(proxy.url, { token });
  proxy.port = streamPort;
  const total = session.variable(0);
  const sums = session.variable(new Float32Array(largest));
  const queue = session.queue({ capacity: 10_000 });
  const expected = { total: 0, sums: new Float32Array(largest), queue: [] };
  const upload = new Float32Array(largest);
  const steps = [
    (scope, round) => {
      for (let count = 0; count < 20; count++) total.assignAdd(scope.add(round, count));
      expected.total += 20 * round + 190;
    },
    async (scope, round) => {
      await queue.enqueue([scope.tensor(round)]);
      expected.queue.push(round);
    },
    async (scope, round) => {
      for (let at = 0; at < largest; at++) expected.sums[at] += upload[at] = (at + round) % 251;
      sums.assignAdd(scope.tensor(upload));
      await null;
      upload.fill(NaN);
    },
    async () => {
      const reads = await Promise.all([sums.read(), total.item(), sums.read()]);
      assert.deepEqual([reads[0].data, reads[1], reads[2].data], [expected.sums, expected.total, expected.sums]);
    },
    async (scope) => {
      if (expected.queue.length > 0) assert.equal(await (await scope.dequeue(queue))[0].item(), expected.queue.shift());
    },
    async (scope) => {
      scope.reshape(scope.tensor([1, 2]), [3]);
      await assert.rejects(session.sync(), { code: 'INVALID_ARGUMENT' });
    },
  ];
  for (let round = 0; round < rounds; round++) {
    await session.scope(async (scope) => void (await steps[Math.floor(choosing() * steps.length)](scope, round)));
  }

  // A failure that was pushed twice would be thrown here, or would have aborted an update.
  await session.sync();
  assert.equal(await total.item(), expected.total);
  assert.deepEqual((await sums.read()).data, expected.sums);
  await queue.close();
  const left = [];
  for await (const [element] of session.drain(queue)) left.push(await element.item());
  assert.deepEqual(left, expected.queue);
  assert.equal((await session.describe()).tensors, 2);
  await session.close();
  return proxy.cuts;
}
