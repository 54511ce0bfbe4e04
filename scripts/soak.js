/** Holds many sessions of mixed work while engines are killed, sockets are cut and callers vanish. See docs/soak.md. */
import { Command, InvalidArgumentError } from 'commander';
import { count, megabytes } from '../bench/report.js';
import { planFor } from './soak/plan.js';
import { formatReport } from './soak/report.js';
import { Soak } from './soak/run.js';

const integerFrom = (least) => (text) => {
  if (/^\d{1,9}$/.test(text) && Number(text) >= least) return Number(text);
  throw new InvalidArgumentError(`It must be an integer of at least ${least}.`);
};

const program = new Command('npm run soak --')
  .option('--seconds <count>', 'how long the work lasts', integerFrom(10), 600)
  .option('--sessions <count>', 'how many sessions work at once', integerFrom(12), 200)
  .option('--seed <integer>', "chooses the faults and each caller's work", integerFrom(0), 1)
  .parse();
if (process.platform !== 'linux') program.error('The soak reads /proc, and so needs Linux.');
// Exiting ends the server, which a signal's default action would not.
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => process.exit(1));

const soak = new Soak(planFor(program.opts()));
await soak.run((seconds) => {
  const { heap, server, engines } = soak.samples.at(-1);
  const inEngines = [...engines.values()].reduce((total, bytes) => total + bytes, 0);
  console.error(
    `${Math.round(seconds)} s: ${count(soak.tally.microseconds.count)} rounds, heap ${megabytes(heap)}, ` +
      `server ${megabytes(server)}, ${engines.size} engines ${megabytes(inEngines)}${soak.findings.isEmpty ? '' : ', FAILING'}`,
  );
});
// A caller that hangs would keep the process alive.
process.stdout.write(`${formatReport(soak)}\n`, () => process.exit(soak.findings.isEmpty ? 0 : 1));
