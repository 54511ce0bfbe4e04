/** What a second CPU device gains: two independent chains of 512×512 products. */
import assert from 'node:assert/strict';
import { connect } from 'eagerd/client';
import { median } from './compare.js';
import { timeInTurns } from './timing.js';

const size = 512;
const chainLength = 32;
const leastSpeedUp = 1.6;

export async function measureDevices(url) {
  // Every device has one thread, so only running side by side can gain anything.
  const two = await connect(url, { cpuDevices: 2, threads: 1 });
  const one = await connect(url, { threads: 1 });
  const workloads = [chainsOn(two, ['CPU:0', 'CPU:1']), chainsOn(one, ['CPU:0', 'CPU:0'])];
  const [apart, together] = await timeInTurns(workloads);
  await Promise.all([two.close(), one.close()]);
  return [
    {
      name: `two chains of ${chainLength} ${size}×${size} MatMuls: two CPU devices / one`,
      seconds: median(apart),
      baselineSeconds: median(together),
      target: 1 / leastSpeedUp,
    },
  ];
}

/** Each product rotates the columns, so a chain's result is exact, and tells how many products ran. */
function chainsOn(session, devices) {
  const matrix = (element) =>
    Float32Array.from({ length: size * size }, (_, at) => element(Math.floor(at / size), at % size));
  const chains = devices.map((device, chain) => {
    const shift = chain + 1;
    const options = { shape: [size, size], device };
    const element = (row, column) => (row + column * shift) % 1021;
    return {
      device,
      start: session.tensor(matrix(element), options),
      rotation: session.tensor(
        matrix((row, column) => Number(row === (column + shift) % size)),
        options,
      ),
      lastRow: Array.from({ length: size }, (_, column) => element(size - 1, (column + shift * chainLength) % size)),
    };
  });

  function run(scope) {
    const placed = chains.map(({ device }) => scope.on(device));
    let products = chains.map(({ start }) => start);
    for (let link = 0; link < chainLength; link++) {
      products = products.map((product, chain) => {
        const next = placed[chain].matMul(product, chains[chain].rotation);
        if (link > 0) product.release();
        return next;
      });
    }
    const rows = products.map((product, chain) => placed[chain].gather(product, size - 1));
    return Promise.all(rows.map((row) => row.toArray()));
  }
  const expected = chains.map(({ lastRow }) => lastRow);
  return {
    run: () => session.scope(run),
    check: (rows) => assert.deepEqual(rows, expected, 'eagerd computed the wrong products.'),
  };
}
