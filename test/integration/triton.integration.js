/** NVIDIA's stock client against the Open Inference routes. */
import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import t from 'tap';
import { dtypes } from '../../dist/protocol/dtypes.js';
import { environments, pythonWith } from '../../scripts/conda.js';
import { examplesIn } from '../manual.js';
import { model, node } from '../models.js';
import { scaler, servingOf } from '../serving.js';
import { serve } from '../support.js';

const python = pythonWith(environments.triton);
const script = fileURLToPath(new URL('triton-caller.py', import.meta.url));

const token = 'open-sesame';
const server = await serve(t, ['--token', token], { token });
const serving = servingOf(server);
const ports = (suffix) => Object.fromEntries(dtypes.map((dtype) => [dtype + suffix, [dtype, null]]));
const nodes = dtypes.map((dtype) => node('Identity', dtype, `${dtype}_out`));
await serving.put('echo', model({ inputs: ports(''), nodes, outputs: ports('_out') }));
await serving.put('double it', scaler(2), '?maxBatchSize=8&maxDelayMs=200');

const { stdout } = await promisify(execFile)(python, [script, `127.0.0.1:${server.port}`, token], { timeout: 120_000 });
const seen = JSON.parse(stdout);

t.test('health and metadata', async (t) => {
  t.strictSame(seen.health, [true, true]);
  t.strictSame(seen.ready, [true, true, false, false]);
  t.match(seen.server, { name: 'eagerd', extensions: ['binary_tensor_data'] });
  t.strictSame(seen.metadata.inputs, [{ name: 'x', datatype: 'FP32', shape: [-1, -1] }]);
  t.has(seen.configuration, { max_batch_size: 8, input: [{ name: 'x', data_type: 'TYPE_FP32', dims: [-1] }] });
  t.match(seen.index, [{ name: 'double it', state: 'READY' }, { name: 'echo' }]);
});

t.test('every dtype comes back bit for bit, in every form', async (t) => {
  t.equal(Object.keys(seen.echoes).length, 6);
  for (const [form, echo] of Object.entries(seen.echoes))
    t.strictSame(echo, { sent: dtypes.length, changed: [] }, form);
});

t.test('inference', async (t) => {
  t.strictSame(seen.chosen, { id: 'r1', y: [[2, 4]] });
  t.strictSame(seen.empty, [0, 3]);
  t.equal(seen.large, 2 * 1024 * 1024);
  t.strictSame(seen.concurrent, [0, 2, 4, 6, 8, 10, 12, 14]);
  const { calls, runs } = await serving.describe('double it');
  t.ok(runs < calls, 'concurrent calls were joined');
});

t.test('errors reach the caller as text', async (t) => {
  t.match(seen.failures, [
    { status: '400', message: /"x".*INT32, but must be FP32/ },
    { status: '404', message: /"absent"/ },
    { status: '401', message: /token/ },
  ]);
});

t.test("the manual's example prints its result", async (t) => {
  const server = await serve(t);
  await servingOf(server).put('ranker', scaler(2));
  const { code } = examplesIn('python').find(({ page }) => page === 'docs/serving.md');
  const program = code.replace('8080', server.port);
  t.equal((await promisify(execFile)(python, ['-c', program], { timeout: 60_000 })).stdout, '[[2. 4.]]\n');
});
