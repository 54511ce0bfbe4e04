import t from 'tap';
import { checkMemory } from '../../../dist/runtime/engine/output-limits.js';

t.test('an output must fit in memory twice', async (t) => {
  const free = process.availableMemory();
  t.throws(() => checkMemory(0.75 * free), { code: 'RESOURCE_EXHAUSTED' });
  t.doesNotThrow(() => checkMemory(0.25 * free));
});
