/** A tenant that floods a server until it is stopped. It has a process of its own, so that the timed caller's loop is free. */
import { Agent, request } from 'node:http';
import { json } from 'node:stream/consumers';
import WebSocket from 'ws';

const [kind, url, token] = process.argv.slice(2);
const options = { headers: { authorization: `Bearer ${token}` }, agent: new Agent({ keepAlive: true }) };
const negation = { type: 'op', op: 'Neg', inputs: [1], outputs: ['x'], replace: true };

const post = (path, body) =>
  new Promise((resolve, reject) =>
    request(url + path, { method: 'POST', ...options }, resolve)
      .on('error', reject)
      .end(body),
  ).then(json);

async function overRest(connections, path, body) {
  const text = JSON.stringify(body);
  await Promise.all(
    Array.from({ length: connections }, async () => {
      for (;;) await post(path, text);
    }),
  );
}

async function overSockets(count, commands) {
  const { id } = await post('/v1/sessions');
  const text = JSON.stringify([...Array(commands - 1).fill(negation), { ...negation, id: 1 }]);
  for (let opened = 0; opened < count; opened++) {
    const socket = new WebSocket(`${url}/v1/sessions/${id}/stream`, { headers: options.headers });
    for (const event of ['open', 'message']) socket.on(event, () => socket.send(text));
  }
}

await {
  connections: () => overRest(256, '/v1/ops/Neg', { inputs: [1] }),
  sockets: () => overSockets(256, 10),
  lists: () => overSockets(4, 50_000),
}[kind]();
