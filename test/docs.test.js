import { execFileSync } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import t from 'tap';
import { commands } from '../dist/protocol/commands.js';
import { httpStatuses, reasons } from '../dist/protocol/errors.js';
import { serveOptions } from '../dist/server/config.js';
import { anyServer, briefProgramFlags } from './support.js';

const root = new URL('..', import.meta.url);
const page = (path) => readFileSync(new URL(path, root), 'utf8');
const pages = [
  'README.md',
  ...readdirSync(new URL('docs', root))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];

t.test('the manual names every command, code, reason and flag', async (t) => {
  const flags = serveOptions.map(({ long }) => long);
  for (const [path, words] of [
    ['docs/errors.md', [...Object.keys(httpStatuses), ...reasons]],
    ['docs/server.md', flags.filter((flag) => !flag.startsWith('--max-'))],
    ['docs/limits.md', flags.filter((flag) => flag.startsWith('--max-'))],
  ]) {
    t.strictSame(
      words.filter((word) => !page(path).includes(`\`${word}\``)),
      [],
    );
  }
  const manual = pages.map(page).join();
  t.strictSame(
    Object.keys(commands).filter((type) => !manual.includes(`\`${type}\``)),
    [],
  );
});

t.test("the manual's programs print what their comments say", async (t) => {
  const server = await anyServer(t);
  const programs = pages.flatMap((path) => [...page(path).matchAll(/```js\n(.*?)```/gs)].map(([, code]) => code));
  t.ok(programs.length > 0);
  for (const code of programs) {
    const input = code.replaceAll('http://127.0.0.1:8080', server.url);
    const printed = execFileSync(process.execPath, [...briefProgramFlags, '--input-type=module'], {
      input,
      cwd: root,
      timeout: 30_000,
      env: {},
    });
    t.equal(String(printed), [...code.matchAll(/console\.log.* \/\/ (.*\n)/g)].map(([, line]) => line).join(''));
  }
  const [, path, body, reply] = /curl localhost:8080(\S+) -d '(.*)'\n# (.*)/.exec(page('README.md'));
  t.equal(String((await server.call('POST', path, body)).body), reply);
});
