import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { createInterface } from 'node:readline';
import { fileURLToPath } from 'node:url';

export const cli = fileURLToPath(new URL('../dist/server/cli.js', import.meta.url));

/** Starts the built server on a free port of the loopback interface. */
export async function startServer(
  flags = [],
  { env = {}, keepLogs = true, nodeFlags = [], program = cli, detached, onLog } = {},
) {
  const child = spawn(process.execPath, [...nodeFlags, program, 'serve', '--port', '0', ...flags], {
    // Work that is left running must not hold up `stop`, unless the caller asks for a drain.
    env: { PATH: process.env.PATH, EAGERD_DRAIN_SECONDS: '0', ...env },
    detached,
    stdio: ['ignore', 'pipe', 'inherit'],
  });
  const exited = once(child, 'exit');
  const kill = () => child.kill('SIGKILL');
  process.once('exit', kill);

  const logs = [];
  const engines = [];
  const port = await new Promise((resolve, reject) => {
    createInterface(child.stdout).on('line', (line) => {
      const entry = JSON.parse(line);
      if (keepLogs) logs.push(entry);
      onLog?.(entry);
      if (entry.msg === 'engine started') engines.push(entry.engine);
      if (entry.msg === 'ready') resolve(entry.port);
    });
    exited.then(([status]) => reject(new Error(`The server exited with status ${status} before it was ready.`)));
  });

  return {
    url: `${flags.includes('--tls-cert') ? 'https' : 'http'}://127.0.0.1:${port}`,
    port,
    pid: child.pid,
    logs,
    /** Resolves to its exit status. */
    exited: exited.then(([status]) => status),
    /** The process id of every engine that it has started, oldest first. */
    engines,
    async stop(signal = 'SIGTERM') {
      process.off('exit', kill);
      child.kill(signal);
      // A process that a test has frozen would never hear the signal.
      child.kill('SIGCONT');
      return (await exited)[0];
    },
  };
}
