import t from 'tap';
import { workThroughCuts } from '../client/cut-at-random.js';
import { serve } from '../support.js';

t.test('no cut loses a command or repeats one', async (t) => {
  const { port } = await serve(t);
  const seeds = [2, 3, 4, 5, 6, 7];
  const cuts = await Promise.all(seeds.map((seed) => workThroughCuts(t, port, { seed, rounds: 200 })));
  for (const [at, seed] of seeds.entries()) t.ok(cuts[at] > 10, `seed ${seed}: ${cuts[at]} cuts`);
});
