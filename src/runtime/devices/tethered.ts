/** Starts Node programs that cannot outlive the server, even if it is killed while their only thread is in a kernel. */
import { spawn, type ChildProcess, type SpawnOptions } from 'node:child_process';
import { existsSync } from 'node:fs';

const shell = '/bin/sh';

/**
 * Either way the shell becomes the program, which so keeps its process id. Linux can kill it when its parent dies.
 * Elsewhere a subshell waits for the end of standard input, which only the server holds open, and then kills the
 * program's process group. The subshell is in that group, so the group's number cannot have passed to another.
 */
const script = `
if setpriv --pdeathsig KILL true 2> /dev/null; then exec setpriv --pdeathsig KILL "$@"; fi
exec 9<&0
(trap '' INT TERM HUP; read -r line <&9; kill -s KILL -- -$$) > /dev/null 2>&1 3>&- 4>&- &
exec "$@" 9<&-`;

/** `outputs` are its descriptors from 1 to at most 4. Its own process group keeps a terminal's Ctrl-C from it. */
export function spawnTethered(
  nodeArguments: readonly string[],
  env: NodeJS.ProcessEnv,
  outputs: readonly ('pipe' | 'ignore')[],
): ChildProcess {
  const options: SpawnOptions = { env, stdio: ['pipe', ...outputs] };
  // On Windows, Node itself ties every child that is not detached to its parent.
  if (process.platform === 'win32') return spawn(process.execPath, nodeArguments, options);
  if (!existsSync(shell)) return spawn(process.execPath, nodeArguments, { ...options, detached: true });
  return spawn(shell, ['-c', script, 'eagerd', process.execPath, ...nodeArguments], { ...options, detached: true });
}
