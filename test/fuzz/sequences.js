/** Well-formed commands of every type in any order, some of whose names are of the wrong kind. */
import { anyCommand, withWorld } from './commands.js';

const clearing = [{ type: 'executor.clear' }, { type: 'executor.clear', executor: 'lane' }];

export function sequenceCase(random) {
  const confusion = random.pick([0, 0.1, 0.4]);
  const lists = random.list(8, 24, () => {
    const commands = random.list(1, random.pick([1, 1, 3]), () => anyCommand(random, confusion));
    return random.chance(0.3) ? [random.pick(clearing), ...commands] : commands;
  });
  // A command may rightly wait for a lock that a later one frees, so a request has a timeout of its own.
  const steps = random.chance(0.7)
    ? [{ messages: lists.map((text) => ({ text })) }]
    : lists.map((commands) => ({ path: '/v1/sessions/:id/commands', body: { commands, timeoutMs: 10_000 } }));
  return withWorld(steps, { async: random.chance(0.2), placement: random.pick(['silent', 'silent', 'explicit']) });
}
