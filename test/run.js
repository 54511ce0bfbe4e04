/**
 * Runs the test files whose names end in the given way. tap's own command, and its `t.spawn`, put loaders and coverage into every
 * process below them, servers and engines too. That costs seconds each, and changes how a process takes signals.
 */
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync, statSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import t from 'tap';
import { anyServer, briefProgramFlags } from './support.js';

const suffix = process.argv[2];
const isQuick = suffix === '.test.js';
const timeoutSeconds = isQuick ? 120 : 900;
const { url } = await anyServer(t);
const env = { ...process.env, SHARED_SERVER_URL: url, ORT_DISABLE_TELEMETRY: '1', TAP_TIMEOUT: String(timeoutSeconds) };

t.setTimeout(0);
// One more than the cores, since a file often waits, for a timer or for the shared server.
t.jobs = Math.min(availableParallelism() + (isQuick ? 1 : 0), 4);
const files = readdirSync('test', { recursive: true }).filter((file) => file.endsWith(suffix));
// The largest take about the longest, and go first so that no core is idle at the end. These are short, but slow.
const slow = /\b(examples|mnist|package|parameter-server)\.integration\.js$/;
const sizeOf = (file) => (slow.test(file) ? Number.MAX_SAFE_INTEGER : statSync(`test/${file}`).size);
for (const file of files.sort((first, second) => sizeOf(second) - sizeOf(first))) {
  const flags = isQuick ? briefProgramFlags : [];
  t.test(file, { timeout: 0 }, async (t) => {
    const options = { env, stdio: ['ignore', 'pipe', 'inherit'], timeout: 1000 * timeoutSeconds };
    const child = spawn(process.execPath, [...flags, `test/${file}`], options);
    t.stdin(file, { tapStream: child.stdout, timeout: 0 });
    t.strictSame(await once(child, 'exit'), [0, null], 'it exits well');
  });
}
