import { request } from 'node:http';
import { connect } from 'eagerd/client';
import t from 'tap';
import { oneEngine, openStream, serve } from '../support.js';

/** `fetch` does not let a caller set Host. */
const statusOf = (server, path, headers, method = 'GET') =>
  new Promise((resolve) =>
    request(server.url + path, { method, headers }, (reply) => resolve(reply.resume().statusCode)).end(),
  );
const streamUrl = (server, session) => `ws://127.0.0.1:${server.port}${session.path}/stream`;

const allowed = ['--allow-origin', 'https://app.example/, http://localhost:3000', '--allow-host', 'Eagerd.Example'];
const server = await serve(t, [...allowed, ...oneEngine]);

t.test('--token is taken from a header, or from a subprotocol', async (t) => {
  const token = 's3cret/+=';
  const server = await serve(t, oneEngine, { token, env: { EAGERD_TOKEN: token } });
  const session = await server.session();
  t.equal(await statusOf(server, '/v1/devices', {}), 401);
  t.equal(await statusOf(server, '/v1/devices', { authorization: `bearer ${token}` }), 200);

  const url = streamUrl(server, session);
  const asProtocol = (secret) => ['eagerd', `eagerd.bearer.${Buffer.from(secret).toString('base64url')}`];
  await t.rejects(openStream(t, url), /401/);
  await t.rejects(openStream(t, url, {}, asProtocol('wrong')), /401/);
  t.equal((await openStream(t, url, {}, asProtocol(token))).socket.protocol, 'eagerd');
  await (await connect(server.url, { token: `${token}\r\n` })).close();
  await t.rejects(connect(server.url, { token: `${token}\nmore` }), { message: /^The token must be [^3]*$/ });
  t.notMatch(JSON.stringify(server.logs), 's3cret');
});

t.test('a page from another origin is turned away, unless that origin is allowed', async (t) => {
  const url = streamUrl(server, await server.session());
  for (const origin of ['https://other.example', 'null', 'http://127.0.0.1:1', 'https://app.example.other.example']) {
    const reply = await server.call('POST', '/v1/sessions', '', { headers: { origin } });
    t.match(reply, { status: 403, error: { code: 'PERMISSION_DENIED', message: /--allow-origin/ } });
    await t.rejects(openStream(t, url, { origin }), /403/);
  }
  for (const origin of ['https://app.example', 'http://localhost:3000', server.url]) {
    t.equal(await statusOf(server, '/v1/sessions', { origin }, 'POST'), 201);
    await t.resolves(openStream(t, url, { origin }));
  }
  const headers = { origin: 'https://app.example', 'access-control-request-method': 'PUT' };
  const preflight = await server.call('OPTIONS', '/v1/run', undefined, { headers });
  t.equal(preflight.headers.get('access-control-allow-origin'), 'https://app.example');
});

t.test('a name that was pointed at this machine is turned away, unless it is allowed', async (t) => {
  const url = streamUrl(server, await server.session());
  for (const host of ['rebound.example', 'localhost.rebound.example', '127.0.0.1.rebound.example:80']) {
    t.equal(await statusOf(server, '/v1/devices', { host, origin: `http://${host}` }), 403);
    await t.rejects(openStream(t, url, { headers: { host } }), /403/);
  }
  for (const host of ['localhost:1', '[::1]:8080', 'eagerd.example']) {
    t.equal(await statusOf(server, '/v1/devices', { host }), 200);
  }
  t.equal(await statusOf(server, '/readyz', { host: 'probe.example' }), 200);
});
