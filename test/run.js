/**
 * Runs the test files whose names end in the given way. tap's own command puts loaders for TypeScript and coverage into every
 * process, which costs seconds each, and these tests are plain JavaScript that drives the built server.
 */
import { readdirSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import t from 'tap';
import { serve } from './support.js';

const suffix = process.argv[2];
const timeoutSeconds = suffix === '.test.js' ? 120 : 900;
const { url } = await serve(t);
const env = { ...process.env, SHARED_SERVER_URL: url, ORT_DISABLE_TELEMETRY: '1', TAP_TIMEOUT: String(timeoutSeconds) };

t.setTimeout(0);
t.jobs = Math.min(availableParallelism(), 4);
for (const file of readdirSync('test', { recursive: true }).sort()) {
  if (file.endsWith(suffix)) t.spawn(process.execPath, [`test/${file}`], { env, timeout: 1000 * timeoutSeconds }, file);
}
