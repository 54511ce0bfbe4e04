/** Checks the repository's files: that a checkout works where names ignore case, and that Markdown's local links and anchors lead somewhere. */
import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { environments, folderWith } from './conda.js';

const listing = execFileSync('git', ['ls-files', '-z', '--cached', '--others', '--exclude-standard']);
const files = String(listing).split('\0').filter(Boolean);

const withFolders = (file) => file.split('/').map((_, index, parts) => parts.slice(0, index + 1).join('/'));
const spellings = new Map();
for (const path of new Set(files.flatMap(withFolders))) {
  const key = path.normalize().toLowerCase();
  if (spellings.has(key)) {
    console.error(`${spellings.get(key)} and ${path} differ only in case.`);
    process.exitCode = 1;
  }
  spellings.set(key, path);
}

const lychee = join(folderWith(environments.lychee), 'bin/lychee');
const pages = files.filter((file) => file.endsWith('.md') && existsSync(file));
const flags = ['--offline', '--include-fragments', '--no-progress', '--root-dir', process.cwd()];
if (spawnSync(lychee, [...flags, ...pages], { stdio: 'inherit' }).status !== 0) process.exitCode = 1;
