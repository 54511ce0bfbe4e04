/** Programs from Debian's packages. Each has its package's name, and one that is on PATH already is used as it is. */
import { execFileSync } from 'node:child_process';
import { existsSync, mkdirSync, readdirSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { cache } from './conda.js';

function find(program, ...otherFolders) {
  const folders = [...process.env.PATH.split(delimiter), ...otherFolders];
  return folders.map((folder) => join(folder, program)).find((path) => existsSync(path));
}

function aptGet(command, program, cwd) {
  if (process.getuid?.() !== 0) throw new Error(`Install ${program}, and put it on PATH.`);
  mkdirSync(cwd, { recursive: true });
  const env = { ...process.env, DEBIAN_FRONTEND: 'noninteractive' };
  for (const words of [['update'], [...command, program]]) {
    // Test files run side by side, and a second apt-get would fail where it could wait.
    const queued = [join(cache, 'apt.lock'), 'apt-get', '--quiet', ...words];
    execFileSync('flock', queued, { cwd, env, stdio: ['ignore', 2, 2], timeout: 600_000 });
  }
}

/** Installs a program with what it depends on, once, and returns its path. */
export function installed(program) {
  if (!find(program)) aptGet(['install', '--yes', '--no-install-recommends'], program, cache);
  return find(program);
}

/** The same for a server, which is only unpacked: to install it would also start it, on every interface. */
export function unpacked(server, program = server) {
  const folder = join(cache, server);
  const programs = ['usr/sbin', 'usr/bin'].map((path) => join(folder, path));
  if (!find(program, ...programs)) {
    aptGet(['download'], server, folder);
    const archive = readdirSync(folder).find((name) => name.endsWith('.deb'));
    execFileSync('dpkg-deb', ['--extract', archive, '.'], { cwd: folder, timeout: 60_000 });
  }
  return find(program, ...programs);
}
