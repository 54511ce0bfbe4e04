/** Whether memory stays level. The first third of a run is warm-up, and the last third is compared with the second. */
import { memoryOf } from '../../bench/processes.js';

/** Before this, code and caches are still warming up. */
export const leastSecondsToJudge = 300;

export const median = (values) => values.toSorted((first, second) => first - second)[values.length >> 1];
const lowest = (values) => Math.min(...values);
const sum = (values) => values.reduce((total, value) => total + value, 0);

export async function sampleMemory(server) {
  const heap = await server.liveHeap();
  const engines = server.livingEngines().map(({ pid }) => [pid, residentBytes(pid)]);
  return { heap, server: residentBytes(server.pid), engines: new Map(engines) };
}

/** An engine may end at any moment. */
function residentBytes(pid) {
  try {
    return memoryOf({ pid, engines: [] }, 'VmRSS');
  } catch {
    return 0;
  }
}

/** Gives each measure's level in the two thirds, and whether it is within its allowance. */
export function judgeMemory(samples) {
  const third = Math.floor(samples.length / 3);
  const [earlier, later] = [samples.slice(-2 * third, -third), samples.slice(-third)];
  // An engine that is killed takes its leaks with it.
  const lasting = [...earlier[0].engines.keys()].filter((pid) => later.at(-1).engines.get(pid) > 0);
  const measures = [
    // Work in flight only ever adds to the heap, and a leak raises its floor.
    ["the server's live heap", ({ heap }) => heap, lowest, 0.05],
    ['the server, resident', ({ server }) => server, median, 0.1],
    [
      `the ${lasting.length} engines that lasted, resident`,
      ({ engines }) => sum(lasting.map((pid) => engines.get(pid))),
      median,
      0.05,
    ],
    ['the server and all engines, resident', ({ server, engines }) => sum([server, ...engines.values()]), median, 0.1],
  ];
  return measures.map(([name, measure, level, allowance]) => {
    const [before, after] = [earlier, later].map((part) => level(part.map(measure)));
    const growth = after / before - 1;
    return { name, before, after, growth, allowance, isLevel: growth <= allowance };
  });
}
