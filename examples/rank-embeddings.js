/**
 * Uploads 100,000 embeddings once, then finds the ten nearest to a query in one request. It needs only `fetch`.
 *
 *     node examples/rank-embeddings.js [URL]
 *
 * The URL is by default EAGERD_URL or http://127.0.0.1:8080. EAGERD_TOKEN holds the server's token, if it has one.
 */
import { realpathSync } from 'node:fs';
import { fileURLToPath } from 'node:url';

const count = 100_000;
const width = 384;

/** Stands in for a model's output: the same numbers on every run, and a query that is one row with noise added. */
export function makeData() {
  let state = 1;
  const random = () => {
    state = (Math.imul(state, 1_664_525) + 1_013_904_223) >>> 0;
    return state / 2 ** 31 - 1;
  };
  const embeddings = new Float32Array(count * width).map(random);
  const planted = 31_415;
  const query = embeddings.slice(planted * width, (planted + 1) * width).map((value) => value + random() / 2);
  return { embeddings, query, planted };
}

const op = (name, inputs, outputs, fields) => ({ type: 'op', op: name, inputs, outputs, ...fields });

/** Scales each row to length 1 now, so that a query's cosines take one product. */
async function upload(session, embeddings) {
  await request('PUT', `${session}/tensors/embeddings?dtype=float32&shape=${count},${width}`, embeddings);
  await request('POST', `${session}/commands`, {
    commands: [op('LpNormalization', ['embeddings'], ['embeddings'], { replace: true })],
  });
}

/** Names that begin with `$` are freed when the request ends, so any number of callers can rank at once. */
async function rank(session, query) {
  const { results } = await request('POST', `${session}/commands`, {
    commands: [
      op('LpNormalization', [Array.from(query)], ['$query']),
      op('MatMul', ['embeddings', '$query'], ['$cosines']),
      op('TopK', ['$cosines', 10], ['$best', '$rows'], { fetch: true }),
    ],
  });
  const [best, rows] = results.at(-1).outputs;
  return rows.data.map((row, place) => ({ row, cosine: best.data[place] }));
}

async function request(method, url, body = {}) {
  const isRaw = ArrayBuffer.isView(body);
  const headers = { 'content-type': isRaw ? 'application/octet-stream' : 'application/json' };
  if (process.env.EAGERD_TOKEN) headers.authorization = `Bearer ${process.env.EAGERD_TOKEN}`;
  const response = await fetch(url, { method, headers, body: isRaw ? body : JSON.stringify(body) });
  const reply = await response.json();
  if (reply.error) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}

async function timed(description, work) {
  const start = performance.now();
  const result = await work();
  console.log(`${description} in ${Math.round(performance.now() - start)} ms.`);
  return result;
}

async function main(url = process.env.EAGERD_URL || 'http://127.0.0.1:8080') {
  const sessions = `${url.replace(/\/+$/, '')}/v1/sessions`;
  const session = `${sessions}/${(await request('POST', sessions)).id}`;
  try {
    const { embeddings, query, planted } = makeData();
    await timed(`Uploaded ${count} embeddings of ${width} floats`, () => upload(session, embeddings));
    const nearest = await timed(`Ranked them against a noisy copy of row ${planted}`, () => rank(session, query));
    for (const { row, cosine } of nearest) console.log(`row ${String(row).padStart(5)}  cosine ${cosine.toFixed(6)}`);
  } finally {
    await request('DELETE', session);
  }
}

// Importing this file for its data runs nothing.
if (realpathSync(process.argv[1]) === fileURLToPath(import.meta.url)) await main(process.argv[2]);
