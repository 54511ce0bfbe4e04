/** Costs that are judged against a baseline, which is measured at the same time. */
import { measureBatching } from './batching.js';
import { measureCall } from './call.js';
import { measureConvolutions } from './convolution.js';
import { measureDevices } from './devices.js';
import { withServer } from './processes.js';
import { measureSearch } from './search.js';

/** Each takes a server's URL, and gives rows in which `seconds` may be at most `target` times `baselineSeconds`. */
export const ratioGroups = {
  search: measureSearch,
  call: measureCall,
  batching: measureBatching,
  devices: measureDevices,
  async convolution(url) {
    return (await measureConvolutions(url)).map(({ name, forwardSeconds, backwardSeconds }) => ({
      name: `${name}: backward / forward`,
      seconds: backwardSeconds,
      baselineSeconds: forwardSeconds,
      target: 4,
    }));
  },
};

export async function measureRatios(group) {
  const rows = await withServer(({ url }) => ratioGroups[group](url));
  return rows.map((row) => {
    const ratio = row.seconds / row.baselineSeconds;
    return { group, ...row, ratio, met: ratio <= row.target };
  });
}
