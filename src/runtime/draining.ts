/** What a tenant's sessions still take, and still owe, once the server has begun to drain. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { CommandType } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import { isRecord } from '../protocol/validate.js';
import type { Session } from './session.js';

/** A drain is rare and commands are not, so it looks for itself, and no command has to tell it anything. */
const pollMilliseconds = 20;

export const refusal = new EagerError('UNAVAILABLE', 'The server is shutting down, and takes no new work.', {
  reason: 'DRAINING',
});

/** These begin nothing: they collect the results of earlier work, or drop it. */
const windingDown = new Set<unknown>([
  'read',
  'describe',
  'sync',
  'release',
  'executor.cancel',
  'executor.clear',
  'profile.stop',
] satisfies CommandType[]);

/** For commands that arrive during a drain. Those of another task may be steps of work that is in flight there. */
export function refuseNewWork({ id, forTask }: Session, commands: readonly unknown[]): void {
  if (id === '' || forTask !== undefined) return;
  if (!commands.every((command) => isRecord(command) && windingDown.has(command.type))) throw refusal;
}

export async function until(isOver: () => boolean, signal: AbortSignal): Promise<void> {
  while (!signal.aborted && !isOver()) await sleep(pollMilliseconds);
}

/** Waits for the lists that the sessions have now, and not for later ones. */
export function finishLists(sessions: readonly Session[], signal: AbortSignal): Promise<void> {
  const inFlight = sessions.flatMap((session) => [...session.lists].map((list) => ({ session, list })));
  return until(() => inFlight.every(({ session, list }) => session.closed || !session.lists.has(list)), signal);
}
