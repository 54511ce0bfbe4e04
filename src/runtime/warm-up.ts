import { setFlagsFromString } from 'node:v8';

/**
 * Node 20 has no middle tier of compiler, and by default leaves the path of a command unoptimised for its first few
 * thousand runs. Later versions have one, and not this flag.
 */
export function optimizeSooner(): void {
  if (process.versions.node.startsWith('20.')) setFlagsFromString('--interrupt-budget=16000');
}

/**
 * Commands in flight outlive a collection or two, and V8 would conclude that their kind belongs in the old generation.
 * There each dead one keeps its young neighbours alive, which tripled the time spent on collecting.
 */
export function keepCommandsYoung(): void {
  setFlagsFromString('--no-allocation-site-pretenuring');
}

/** If the server was started with these, its engines are too. They save CPU time in a process that ends within seconds. */
export const shortLifeFlags = ['--no-turbofan', '--single-threaded-gc'];
