import { execFileSync } from 'node:child_process';
import t from 'tap';
import { commands } from '../dist/protocol/commands.js';
import { httpStatuses, reasons } from '../dist/protocol/errors.js';
import { serveOptions } from '../dist/server/config.js';
import { parseTenants } from '../dist/server/tokens-file.js';
import { cli } from '../scripts/server-process.js';
import { examplesIn, pages, readPage, root } from './manual.js';
import { anyServer, briefProgramFlags } from './support.js';

t.test('the manual names every command, code, reason and flag', async (t) => {
  const flags = serveOptions.map(({ long }) => long);
  for (const [path, words] of [
    ['docs/errors.md', [...Object.keys(httpStatuses), ...reasons]],
    ['docs/server.md', flags.filter((flag) => !flag.startsWith('--max-'))],
    ['docs/limits.md', flags.filter((flag) => flag.startsWith('--max-'))],
  ]) {
    t.strictSame(
      words.filter((word) => !readPage(path).includes(`\`${word}\``)),
      [],
    );
  }
  const manual = pages.map(readPage).join();
  t.strictSame(
    Object.keys(commands).filter((type) => !manual.includes(`\`${type}\``)),
    [],
  );
});

t.test("the manual's programs print what their comments say", async (t) => {
  const server = await anyServer(t);
  const programs = examplesIn('js');
  t.ok(programs.length > 0);
  // It is inside the package, so that a program can import `eagerd/client`.
  const cwd = t.testdir();
  for (const { code } of programs) {
    const input = code.replaceAll('http://127.0.0.1:8080', server.url);
    const printed = execFileSync(process.execPath, [...briefProgramFlags, '--input-type=module'], {
      input,
      cwd,
      timeout: 30_000,
      env: {},
    });
    t.equal(String(printed), [...code.matchAll(/console\.log.* \/\/ (.*\n)/g)].map(([, line]) => line).join(''));
  }
  const [, path, body, reply] = /curl localhost:8080(\S+) -d '(.*)'\n# (.*)/.exec(readPage('README.md'));
  t.equal(String((await server.call('POST', path, body)).body), reply);
});

t.test("the manual's other examples are right", async (t) => {
  const example = (language, path) => examplesIn(language).find(({ page }) => page === path).code;
  t.equal(parseTenants(example('json', 'docs/tenants.md'), []).length, 2);
  const [, words, printed] = /^\$ eagerd (.*?)\n(.*)/s.exec(example('console', 'docs/formats.md'));
  t.equal(String(execFileSync(process.execPath, [cli, ...words.split(' ')], { cwd: root, timeout: 30_000 })), printed);
});

t.test("the README's table lists every page", async (t) => {
  t.strictSame(
    pages.slice(1).filter((path) => !readPage('README.md').includes(`](${path})`)),
    [],
  );
});
