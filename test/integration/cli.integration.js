import { spawnSync } from 'node:child_process';
import t from 'tap';
import { cli } from '../../scripts/server-process.js';
import { eventually, op, put, serve } from '../support.js';

const run = (flags, env) =>
  spawnSync(process.execPath, [cli, 'serve', ...flags], { env, encoding: 'utf8', timeout: 20_000 });

t.test('a wrong setting stops the start, and is named', async (t) => {
  const taken = await serve(t);
  for (const [flags, env, stderr] of [
    [['--port', 'http'], {}, /--port.*whole number/],
    [[], { EAGERD_OP_TIMEOUT: '-1' }, /EAGERD_OP_TIMEOUT/],
    [[], { EAGERD_TOKEN: '' }, /EAGERD_TOKEN/],
    [['--token', 'two words'], {}, /^(?!.*words).*--token .* is invalid/],
    [['--host', '192.0.2.1'], {}, /there is no token/],
    [['--tokens-file', 'missing.json'], {}, /--tokens-file: .*ENOENT/],
    [['--tokens-file', 'tokens.json'], { EAGERD_TOKEN: 'token' }, /--tokens-file.*cannot be used with.*EAGERD_TOKEN/],
    [['--allow-origin', 'app.example'], {}, /scheme and a host/],
    [['--engine', '2'], {}, /Did you mean --engines/],
    [['--port', String(taken.port)], {}, /EADDRINUSE/],
  ]) {
    t.match(run(flags, env), { status: 1, stderr });
  }
});

t.test('the server listens on loopback, and logs ids but no tensor data', async (t) => {
  const server = await serve(t);
  t.ok(server.logs.some(({ msg }) => msg === `Server listening at ${server.url}`));
  const session = await server.session();
  const commands = [put('x', [31337.5]), op('Gather', ['x', 271828])];
  const reply = await server.call(
    'POST',
    `${session.path}/commands`,
    { commands },
    { headers: { 'x-request-id': 'mine-1' } },
  );
  t.equal(reply.headers.get('x-request-id'), 'mine-1');
  const entry = await eventually(() => server.logs.find(({ reqId, res }) => reqId === 'mine-1' && res));
  t.match(entry, { session: session.id, res: { statusCode: 400 } });
  t.notMatch(JSON.stringify(server.logs), /31337\.5|\b271828\b/);
});
