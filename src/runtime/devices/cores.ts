import { existsSync, readFileSync } from 'node:fs';
import { availableParallelism } from 'node:os';
import { join } from 'node:path';

/** The cores that this process may keep busy. Neither ONNX Runtime nor Node 20 looks at a container's CPU quota. */
export function usableCores(cgroupRoot = '/sys/fs/cgroup'): number {
  const read = (file: string): string[] => {
    const path = join(cgroupRoot, file);
    return existsSync(path) ? readFileSync(path, 'utf8').trim().split(' ') : [];
  };
  // Version 2 of cgroups has both numbers in one file, and version 1 has a file for each.
  const [quota, period] = [...read('cpu.max'), ...read('cpu/cpu.cfs_quota_us'), ...read('cpu/cpu.cfs_period_us')];
  const allowed = Math.ceil(Number(quota) / Number(period));
  return allowed > 0 ? Math.min(allowed, availableParallelism()) : availableParallelism();
}
