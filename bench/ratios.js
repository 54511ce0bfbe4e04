/** Costs that are judged against a baseline, which is measured at the same time. */
import { measureBatching } from './batching.js';
import { measureCall } from './call.js';
import { jobs, measureCluster } from './cluster.js';
import { measureClustering } from './clustering.js';
import { measureConvolutions } from './convolution.js';
import { measureDevices } from './devices.js';
import { measureFairness } from './fairness.js';
import { withCluster, withServer } from './processes.js';
import { measureRestore } from './restore.js';
import { measureScaling } from './scaling.js';
import { measureSearch } from './search.js';

const onServer = (measure) => () => withServer(({ url }) => measure(url));

/**
 * Each gives rows in which `seconds` may be at most `target` times `baselineSeconds`, or the same of `bytes`.
 * A row with no target is not judged.
 */
export const ratioGroups = {
  clustering: onServer(measureClustering),
  scaling: measureScaling,
  search: onServer(measureSearch),
  call: onServer(measureCall),
  batching: onServer(measureBatching),
  devices: onServer(measureDevices),
  cluster: () => withCluster(jobs, measureCluster),
  fairness: measureFairness,
  restore: measureRestore,
  convolution: onServer(async (url) =>
    (await measureConvolutions(url)).map(({ name, forwardSeconds, backwardSeconds }) => ({
      name: `${name}: backward / forward`,
      seconds: backwardSeconds,
      baselineSeconds: forwardSeconds,
      target: 4,
    })),
  ),
};

export async function measureRatios(group) {
  const rows = await ratioGroups[group]();
  return rows.map((row) => {
    const ratio = (row.seconds ?? row.bytes) / (row.baselineSeconds ?? row.baselineBytes);
    return { group, ...row, ratio, met: row.target && ratio <= row.target };
  });
}
