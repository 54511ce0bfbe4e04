/** Runs a Python peer as two processes: a worker that holds the tensors, and a caller that times it. */
import { once } from 'node:events';
import { createServer } from 'node:net';
import { fileURLToPath } from 'node:url';
import { environments, pythonWith } from '../../scripts/conda.js';
import { startProgram } from '../processes.js';
import { schedule } from '../timing.js';

export function pythonPeer(file) {
  const script = fileURLToPath(new URL(file, import.meta.url));
  return async (workloads) => {
    const python = pythonWith(environments.peers);
    const plan = JSON.stringify({ address: `127.0.0.1:${await freePort()}`, schedule, workloads });
    const [worker, caller] = ['worker', 'caller'].map((role) =>
      startProgram(`The ${role} of ${file}`, python, ['-B', script, role, plan], environment()),
    );
    try {
      // A worker ends early only by failing, and its caller would then wait in vain.
      const printed = await Promise.race([caller.output, worker.output]);
      // The libraries print lines of their own before the results.
      return JSON.parse(printed.trimEnd().split('\n').at(-1));
    } finally {
      await Promise.all([caller.stop(), worker.stop()]);
    }
  };
}

function environment() {
  const variables = { ...process.env, no_proxy: '127.0.0.1,localhost' };
  // These would hold a peer to kernels for an older processor.
  delete variables.OPENBLAS_CORETYPE;
  delete variables.OPENBLAS_L2_SIZE;
  return variables;
}

async function freePort() {
  const probe = createServer().listen(0, '127.0.0.1');
  await once(probe, 'listening');
  const { port } = probe.address();
  await once(probe.close(), 'close');
  return port;
}
