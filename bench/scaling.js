/** What ten times as much of something costs, in time and in the resident memory of a server and its engines. Linux only. */
import assert from 'node:assert/strict';
import { once } from 'node:events';
import { request } from 'node:http';
import { json } from 'node:stream/consumers';
import { connect } from 'eagerd/client';
import { median } from './compare.js';
import { memoryOf, withServer } from './processes.js';

const factor = 10;
const target = 12;
const rounds = 3;
const sessionsAtOnce = 16;
const filled = (value, width) => new Float32Array(width).fill(value);

/**
 * Each `run` builds up `size` of its kind, calls `atPeak` while it holds them all, checks a result, and frees them.
 * Each holds `width` floats, which lift even the smaller growth above what garbage adds or hides.
 */
const dimensions = {
  'live tensors': { size: 5000, width: 2048, run: inSession(holdTensors) },
  'ops on a tape': { size: 2500, width: 2048, run: inSession(recordTape) },
  'open sessions': { size: 400, width: 32_768, run: openSessions },
  'ops in one request': { size: 5000, width: 2048, run: sendOneRequest },
};

export async function measureScaling() {
  const rows = [];
  for (const [name, dimension] of Object.entries(dimensions)) {
    const sizes = [factor * dimension.size, dimension.size];
    // Further engines would be a fixed cost, which the baseline may or may not hold.
    const flags = ['--engines', '1'];
    const [large, small] = await withServer((server) => measureDimension(server, dimension), flags);
    const label = `${sizes.map((size) => size.toLocaleString('en')).join(' / ')} ${name}`;
    rows.push(
      { name: `${label}: time`, seconds: large.seconds, baselineSeconds: small.seconds, target },
      { name: `${label}: memory`, bytes: large.bytes, baselineBytes: small.bytes, target },
    );
  }
  return rows;
}

/** The small size is timed on both sides of the large, against drift. Only before it does its memory mean anything. */
async function measureDimension(server, { size, width, run }) {
  // Wide tensors would leave freed memory in the baseline, which would hide much of the smaller growth.
  for (let count = 0; count < factor; count++) await run(server.url, { size: size / factor, width: 1 }, () => {});
  const baseline = memoryOf(server, 'VmRSS');
  async function measure(count) {
    const [seconds, bytes] = [[], []];
    const atPeak = () => bytes.push(memoryOf(server, 'VmRSS') - baseline);
    for (let round = 0; round < rounds; round++) {
      const start = performance.now();
      await run(server.url, { size: count, width }, atPeak);
      seconds.push((performance.now() - start) / 1000);
    }
    return { seconds, bytes };
  }

  const [small, large, smallAgain] = [await measure(size), await measure(factor * size), await measure(size)];
  return [
    { seconds: median(large.seconds), bytes: median(large.bytes) },
    { seconds: median([...small.seconds, ...smallAgain.seconds]), bytes: median(small.bytes) },
  ];
}

function inSession(use) {
  return async (url, sizes, atPeak) => {
    const session = await connect(url);
    await session.scope((scope) => use(scope, sizes, atPeak));
    assert.equal((await session.describe()).tensors, 0, 'Every tensor should have been released.');
    await session.close();
  };
}

async function holdTensors({ tensor, add }, { size, width }, atPeak) {
  const one = tensor(filled(1, width));
  const tensors = [one];
  while (tensors.length < size) tensors.push(add(tensors.at(-1), one));
  assert.deepEqual((await tensors.at(-1).read()).data, filled(size, width), 'eagerd gave a wrong result.');
  atPeak();
  assert.deepEqual((await tensors[size / 2 - 1].read()).data, filled(size / 2, width), 'eagerd kept a wrong value.');
}

/** The tape needs every product, to differentiate a power of the base. */
function recordTape({ tensor, tape }, { size, width }, atPeak) {
  const base = tensor(filled(1, width));
  return tape(
    async ({ mul, gradient }) => {
      let power = mul(base, base);
      for (let ops = 1; ops < size; ops++) {
        const last = power;
        power = mul(last, base);
        last.release();
      }
      const { data } = await gradient(power, base).read();
      atPeak();
      assert.deepEqual(data, filled(size + 1, width), 'eagerd gave a wrong gradient.');
    },
    { watch: base, persistent: true },
  );
}

async function openSessions(url, { size, width }, atPeak) {
  const addresses = [];
  await forEachBelow(size, async (index) => {
    const { id } = await call('POST', `${url}/v1/sessions`);
    addresses[index] = `${url}/v1/sessions/${id}`;
    const commands = [fill('kept', index, width), largestOf('kept')];
    const { results } = await call('POST', `${addresses[index]}/commands`, { commands });
    assert.deepEqual(results.at(-1).outputs[0].data, [index], 'eagerd gave a wrong result.');
  });
  atPeak();
  await forEachBelow(size, (index) => call('DELETE', addresses[index]));
}

async function sendOneRequest(url, { size, width }, atPeak) {
  const add = (_, index) => ({ type: 'op', op: 'Add', inputs: [`t${index}`, 't0'], outputs: [`t${index + 1}`] });
  const commands = [fill('t0', 1, width), ...Array.from({ length: size }, add), largestOf(`t${size}`)];
  const session = `${url}/v1/sessions/${(await call('POST', `${url}/v1/sessions`)).id}`;
  const { results } = await call('POST', `${session}/commands`, { commands });
  atPeak();
  assert.deepEqual(results.at(-1).outputs[0].data, [size + 1], 'eagerd gave a wrong result.');
  await call('DELETE', session);
}

function fill(name, value, width) {
  const inputs = [{ dtype: 'float32', data: value }, [width]];
  return { type: 'op', op: 'Expand', inputs, outputs: [name] };
}

function largestOf(name) {
  return { type: 'op', op: 'ReduceMax', inputs: [name], attrs: { keepdims: 0 }, fetch: true };
}

async function forEachBelow(count, act) {
  let next = 0;
  const work = async () => {
    while (next < count) await act(next++);
  };
  await Promise.all(Array.from({ length: sessionsAtOnce }, work));
}

/** `fetch` costs the caller more than these requests cost the server, which would hide the server's share. */
async function call(method, url, body) {
  const [response] = await once(request(url, { method }).end(JSON.stringify(body)), 'response');
  const reply = await json(response);
  assert.ok(response.statusCode < 300, reply.error?.message);
  return reply;
}
