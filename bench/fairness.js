/** A quiet tenant's round trips beside a tenant that floods the server, against its round trips alone. */
import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { connect } from 'eagerd/client';
import { startProgram, withServer } from './processes.js';
import { implementations } from './systems/eagerd.js';
import { timeRounds } from './timing.js';

const tokens = { quiet: 'token-of-the-quiet-one', flooding: 'token-of-the-flooding-one' };
const floods = {
  connections: '256 connections that each send small ops',
  sockets: '256 sockets that each send lists of 10 ops',
  lists: '4 sockets that each send lists of 50,000 ops',
};
const flooder = fileURLToPath(new URL('flood.js', import.meta.url));

/** A median would leave out the rounds that a long list held up. */
const mean = (rounds) => rounds.length / rounds.reduce((total, seconds) => total + 1 / seconds, 0);

export async function measureFairness() {
  const folder = mkdtempSync(join(tmpdir(), 'eagerd-bench-'));
  const file = join(folder, 'tokens.json');
  const tenants = Object.entries(tokens).map(([name, token]) => ({ name, tokens: [token] }));
  writeFileSync(file, JSON.stringify({ tenants }));
  try {
    const rows = [];
    for (const [kind, flood] of Object.entries(floods)) {
      const times = await withServer(({ url }) => timeBeside(kind, url), ['--tokens-file', file]);
      rows.push({ name: `roundtrip beside ${flood} / alone`, ...times });
    }
    return rows;
  } finally {
    rmSync(folder, { recursive: true });
  }
}

async function timeBeside(kind, url) {
  const session = await connect(url, { token: tokens.quiet });
  const workload = implementations.roundtrip(session);
  const baselineSeconds = mean(await timeRounds(workload));
  const flood = startProgram('The flood', process.execPath, [flooder, kind, url, tokens.flooding], {});
  const ended = flood.output.then(() => Promise.reject(new Error('The flood ended early.')));
  try {
    return { seconds: mean(await Promise.race([timeRounds(workload), ended])), baselineSeconds };
  } finally {
    await flood.stop();
    await session.close();
  }
}
