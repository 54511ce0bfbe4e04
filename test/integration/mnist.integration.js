import { execFile } from 'node:child_process';
import { fileURLToPath } from 'node:url';
import { promisify } from 'node:util';
import t from 'tap';
import { serve } from '../support.js';

t.test('train-mnist reads 98% of the test images, and closes its session', async (t) => {
  const token = 'secret';
  const server = await serve(t, ['--token', token, '--max-sessions', '1'], { token });
  const path = fileURLToPath(new URL('../../examples/train-mnist.js', import.meta.url));
  const options = { env: { EAGERD_TOKEN: token }, timeout: 800_000 };
  const { stdout, stderr } = await promisify(execFile)(process.execPath, [path, server.url], options);
  t.comment(stdout);

  const [, correct] = /^Test accuracy: .* \((\d+) of 10000 images\)$/m.exec(stdout);
  t.ok(Number(correct) >= 9800, `${correct} are right`);
  t.match(stderr, /100% \| epoch/, 'the progress bar fills');
  await t.resolves(server.session(), "the server's only session is free again");
});
