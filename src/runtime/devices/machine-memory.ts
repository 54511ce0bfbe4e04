/** What Linux tells of memory. */
import { readFileSync } from 'node:fs';
import { freemem, totalmem } from 'node:os';

function textOf(path: string): string {
  try {
    return readFileSync(path, 'latin1');
  } catch {
    return '';
  }
}

/** It is 0 for a process that has gone, and on another system. */
export function residentBytes(pid: number | undefined): number {
  return 1024 * Number(/^RssAnon:\s*(\d+)/m.exec(textOf(`/proc/${pid}/status`))?.[1] ?? 0);
}

/** Whether the machine or the container is down to its last twentieth. */
export function isMemoryShort(): boolean {
  const total = Math.min(totalmem(), process.constrainedMemory() || Infinity);
  // A container's cached files count against its limit, but give way.
  const stat = textOf('/sys/fs/cgroup/memory.stat') || textOf('/sys/fs/cgroup/memory/memory.stat');
  const cached = [...stat.matchAll(/^(?:in)?active_file (\d+)/gm)].reduce((sum, [, bytes]) => sum + Number(bytes), 0);
  return Math.min(freemem(), process.availableMemory() + cached) < total / 20;
}
