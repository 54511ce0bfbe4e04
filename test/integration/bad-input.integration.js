import t from 'tap';
import { commandsFor } from '../fuzz/operators.js';
import { checkProperties } from '../fuzz/properties.js';
import { seedsForEveryRoute } from '../fuzz/requests.js';
import { specimens } from '../fuzz/specimens.js';

t.setTimeout(0);
const counts = { requests: seedsForEveryRoute, frames: 30, models: 150, sequences: 30, operators: 700 };
const { server } = await checkProperties(t, { counts, firstSeed: 2001 });

t.test('the operators are valid until they are mutated', async (t) => {
  const refusals = [];
  for (const specimen of specimens) refusals.push((await server.run(commandsFor(specimen))).error?.message);
  t.strictSame(refusals.filter(Boolean), []);
});
