/** Runs a list of commands for an HTTP request. */
import type { Result } from '../protocol/commands.js';
import { EagerError } from '../protocol/errors.js';
import type { CommandList, ListObserver } from '../runtime/command-list.js';
import type { ListOptions } from '../runtime/commands/context.js';
import { refuseNewWork } from '../runtime/draining.js';
import type { Session } from '../runtime/session.js';
import { defaultTimeoutMs } from './bodies.js';
import { markBegun, whenAbandoned } from './idempotency.js';
import type { Call } from './route.js';

/** A list's first failure, with the results of the commands before it. */
export class ListFailure extends Error {
  constructor(
    readonly error: EagerError,
    readonly results: readonly Result[],
  ) {
    super(error.message);
  }
}

type Options = ListOptions & Pick<ListObserver, 'onSettled'> & { timeoutMs?: number | null | undefined };

/** Sets the status to 202 when the commands were only accepted, and are still to run. */
export async function execute(call: Call, session: Session, commands: unknown[], options: Options): Promise<Result[]> {
  if (call.request.isLate) refuseNewWork(session, commands);
  const timeoutMs = options.timeoutMs ?? defaultTimeoutMs;
  let list!: CommandList;
  let timer: NodeJS.Timeout | undefined;
  await new Promise<void>((resolve, reject) => {
    // The list is charged for the body from here on, since it may outlast the request.
    call.request.admission?.ticket.hold(0);
    list = session.submit(commands, { ...options, receivedBytes: call.request.body?.length, onAnswerable: resolve });
    markBegun(call);
    timer = setTimeout(() => {
      const fate = session.id ? 'The commands carry on, unless executor.cancel drops them.' : 'The work was cancelled.';
      reject(new EagerError('DEADLINE_EXCEEDED', `There was no result within ${timeoutMs} ms (timeoutMs). ${fate}`));
    }, timeoutMs);
  }).finally(() => clearTimeout(timer));

  const results: Result[] = [];
  for (const task of list.tasks) {
    if (task.error) throw new ListFailure(task.error, results);
    results.push(task.result ?? (task.promised ? (task.pending as Result) : task.report()));
  }
  if (list.deferred && !list.tasks.some(({ waits }) => waits)) call.reply.code(202);
  return results;
}

/** For a route that stands for one command, whose errors have no place in a list. */
export async function only(results: Promise<Result[]>): Promise<Result> {
  try {
    return (await results)[0]!;
  } catch (error) {
    throw error instanceof ListFailure ? error.error : error;
  }
}

export const requestEnded = new EagerError('CANCELLED', 'The request has ended.');

/** The session ends with the request, so hanging up cancels its work. */
export async function executeSessionless(
  call: Call,
  commands: unknown[],
  { isBrief, ...options }: Options & { isBrief?: boolean },
): Promise<Result[]> {
  const session = call.tenant.openThrowaway(call.request.log as Session['log'], isBrief);
  const close = (): void => session.close(requestEnded);
  whenAbandoned(call, close);
  try {
    return await execute(call, session, commands, options);
  } finally {
    close();
  }
}

export function sessionOf({ request }: Pick<Call, 'request'>): Session {
  return request.tenant.session(request.params.id!);
}
