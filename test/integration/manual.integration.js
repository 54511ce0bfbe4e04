/** Runs the manual's shell examples with bash and curl, as they are written but for their ports. */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { serveOptions } from '../../dist/server/config.js';
import { freePort } from '../../scripts/cluster-process.js';
import { installed } from '../../scripts/debian.js';
import { cli } from '../../scripts/server-process.js';
import { examplesIn } from '../manual.js';
import { scaler } from '../serving.js';
import { scratchFolder, serve } from '../support.js';

/** These need a container, a GPU or other machines. */
const needsMore = /\b(docker|kubectl|npm|git)\b|--gpu|--host/;
const examples = examplesIn('sh');

/** A reader waits for a server to start before the next line, and sees a failure that bash would not. */
const preamble = `
  set -euo pipefail
  trap 'kill $(jobs -p) 2> /dev/null || true; wait' EXIT
  curl() { ${installed('curl')} --silent --show-error --fail-with-body "$@"; }
  await() { until curl "127.0.0.1:$1/readyz" > /dev/null 2>&1; do sleep 0.1; done; }
`;

async function run(t, code) {
  const folder = scratchFolder();
  symlinkSync(cli, join(folder, 'eagerd'));
  writeFileSync(join(folder, 'model.onnx'), scaler(2));
  const startsServer = /eagerd serve/.test(code);
  const first = startsServer ? await freePort() : (await serve(t, ['--data-dir', folder])).port;
  const ports = { 8080: first, 8081: await freePort(), 8082: await freePort() };
  const script = code
    .replace(/^(?:npx )?(eagerd serve .*)&$/gm, (_, start) => {
      return `${start} > /dev/null & await ${/--port (\d+)/.exec(start)?.[1] ?? 8080}`;
    })
    .replace(/\b808[012]\b/g, (port) => ports[port]);
  const env = { PATH: `${folder}:${process.env.PATH}`, EAGERD_PORT: String(first) };
  const options = { cwd: folder, env, stdio: ['ignore', 'pipe', 'inherit'], timeout: 120_000 };
  const shell = spawn('bash', ['-c', preamble + script], options);
  const [printed, [status]] = await Promise.all([text(shell.stdout), once(shell, 'exit')]);
  return { printed, status };
}

const runnable = examples.filter(({ code }) => code.includes('curl') && !needsMore.test(code));
t.ok(runnable.length >= 9);
for (const { page, code } of runnable) {
  t.test(page, async (t) => {
    const { printed, status } = await run(t, code);
    t.equal(status, 0, printed.slice(-300));
    for (const [, reply] of code.matchAll(/^# (\{.*)$/gm))
      t.ok(printed.includes(reply), 'it prints what its comment says');
  });
}

t.test('every example gives eagerd serve flags that exist', async (t) => {
  const starts = examples.flatMap(({ code }) => code.match(/eagerd serve(\\\n|[^#\n])*/g) ?? []);
  const flags = new Set(starts.flatMap((start) => start.match(/--[a-z-]+/g) ?? []));
  t.ok(flags.size > 5);
  t.strictSame(
    [...flags].filter((flag) => !serveOptions.some(({ long }) => long === flag)),
    [],
  );
});
