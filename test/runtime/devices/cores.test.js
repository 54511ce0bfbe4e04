import { availableParallelism } from 'node:os';
import t from 'tap';
import { usableCores } from '../../../dist/runtime/devices/cores.js';

for (const [what, files, cores] of [
  ['no cgroup', {}, availableParallelism()],
  ['no quota', { 'cpu.max': 'max 100000\n' }, availableParallelism()],
  ['half a core', { 'cpu.max': '50000 100000\n' }, 1],
  ['more than the machine has', { 'cpu.max': '900000000 100000\n' }, availableParallelism()],
  ['version 1', { cpu: { 'cpu.cfs_quota_us': '100000\n', 'cpu.cfs_period_us': '100000\n' } }, 1],
  [
    'version 1, no quota',
    { cpu: { 'cpu.cfs_quota_us': '-1\n', 'cpu.cfs_period_us': '100000\n' } },
    availableParallelism(),
  ],
]) {
  t.test(what, async (t) => t.equal(usableCores(t.testdir(files)), cores));
}
