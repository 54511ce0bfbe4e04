import { execFileSync } from 'node:child_process';
import t from 'tap';
import { serveOptions } from '../../dist/server/config.js';
import { cli } from '../../scripts/server-process.js';
import { briefProgramFlags } from '../support.js';

t.test('--help lists every flag with its variable, under a heading', async (t) => {
  const help = execFileSync(process.execPath, [...briefProgramFlags, cli, 'serve', '--help'], {
    env: { EAGERD_TOKEN: 'not-to-be-shown' },
    encoding: 'utf8',
  });
  const [grouped, rest] = help.split('\nOptions:\n');
  const entries = grouped.split(/^ {2}(?=--)/m).slice(1);
  t.strictSame(
    entries.map((entry) => [/^\S+/.exec(entry)[0], /env:\s+(\w+)\)/.exec(entry)?.[1]]),
    serveOptions.map(({ long }) => [long, `EAGERD_${long.slice(2).toUpperCase().replaceAll('-', '_')}`]),
  );
  t.strictSame(rest.match(/--\w+/g), ['--help']);
  t.notMatch(help, 'not-to-be-shown');
});

t.test('every flag refuses a value that makes no sense', async (t) => {
  const accepts = ({ parseArg, defaultValue }, text) => {
    try {
      parseArg?.(text, defaultValue);
      return true;
    } catch {
      return false;
    }
  };
  // These are checked later in the start, which test/integration/cli.integration.js tries.
  const later = ['--token', '--metrics-token', '--plugin', '--cluster', '--cluster-file'];
  t.strictSame(
    serveOptions.filter((option) => [' ', '-1 /x'].every((text) => accepts(option, text))).map(({ long }) => long),
    later,
  );
});
