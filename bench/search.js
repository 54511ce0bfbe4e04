/** What a shared variable costs: the top-10 search over 100,000 embeddings, over REST. */
import assert from 'node:assert/strict';
import { makeData } from '../examples/rank-embeddings.js';
import { median } from './compare.js';
import { timeInTurns } from './timing.js';

const callers = 8;
const searchesPerCaller = 4;
const best = 10;

const attach = { type: 'variable.create', name: 'embeddings', shared: 'embeddings' };

export async function measureSearch(url) {
  const { embeddings, query } = makeData();
  const width = query.length;
  const count = embeddings.length / width;
  const searches = Array.from({ length: callers }, (_, row) => {
    const query = Array.from(embeddings.subarray(row * width, (row + 1) * width));
    return { query, rows: bestRows(embeddings, query) };
  });

  const session = `${url}/v1/sessions/${(await request('POST', `${url}/v1/sessions`, {})).id}`;
  const inSession = (commands) => request('POST', `${session}/commands`, { commands });
  const sessionless = (commands) => request('POST', `${url}/v1/run`, { commands: [attach, ...commands] });
  await request('PUT', `${session}/tensors/embeddings?dtype=float32&shape=${count},${width}`, embeddings);
  await inSession([{ ...attach, name: '$shared', value: 'embeddings', shape: [null, width] }]);

  const [shared, own] = await timeInTurns([sessionless, inSession].map((send) => concurrently(send, searches)));
  const [appending, alone] = await timeInTurns(withAndWithoutAppending(sessionless, searches[0], count));
  const perSearch = (rounds) => median(rounds) / (callers * searchesPerCaller);
  return [
    {
      name: `top-${best} search by ${callers} callers: shared variable / private tensor`,
      seconds: perSearch(shared),
      baselineSeconds: perSearch(own),
      target: 1.2,
    },
    {
      name: 'append a row and search / search alone',
      seconds: median(appending),
      baselineSeconds: median(alone),
      // Sending the matrix again would cost several searches.
      target: 1.5,
    },
  ];
}

function concurrently(send, searches) {
  async function call({ query }) {
    const found = [];
    while (found.length < searchesPerCaller) found.push(await search(send, query));
    return found;
  }
  const expected = searches.map(({ rows }) => Array(searchesPerCaller).fill(rows));
  return {
    run: () => Promise.all(searches.map(call)),
    check: (found) => assert.deepEqual(found, expected, 'eagerd found the wrong rows.'),
  };
}

function withAndWithoutAppending(send, { query, rows }, count) {
  let [expected, appended] = [rows, 0];
  const check = (found) => assert.deepEqual(found, expected, 'eagerd found the wrong rows.');
  async function appendAndSearch() {
    // Each new row scores above all the others, so a search of an older version cannot pass the check.
    const value = query.map((element) => element * (2 + appended));
    expected = [count + appended++, ...expected.slice(0, -1)];
    await send([{ type: 'variable.assign', name: 'embeddings', mode: 'append', value }]);
    return search(send, query);
  }
  return [
    { run: appendAndSearch, check },
    { run: () => search(send, query), check },
  ];
}

async function search(send, query) {
  const { results } = await send([
    { type: 'op', op: 'MatMul', inputs: ['embeddings', query], outputs: ['$scores'] },
    { type: 'op', op: 'TopK', inputs: ['$scores', best], outputs: ['$best', '$rows'], fetch: true },
  ]);
  return results.at(-1).outputs[1].data;
}

function bestRows(embeddings, query) {
  const scores = new Float64Array(embeddings.length / query.length).map((_, row) => {
    let score = 0;
    for (let column = 0; column < query.length; column++)
      score += embeddings[row * query.length + column] * query[column];
    return score;
  });
  return [...scores.keys()].sort((left, right) => scores[right] - scores[left]).slice(0, best);
}

async function request(method, url, body) {
  const isRaw = ArrayBuffer.isView(body);
  const headers = { 'content-type': isRaw ? 'application/octet-stream' : 'application/json' };
  const reply = await (await fetch(url, { method, headers, body: isRaw ? body : JSON.stringify(body) })).json();
  if (reply.error) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}
