/** A session's call of a served function, as part of a batch. */
import { EagerError } from '../../protocol/errors.js';
import type { Context } from '../commands/context.js';
import { allOnServer, type Given } from '../commands/given.js';
import { suits } from '../functions/call-shapes.js';
import { GraphFunction } from '../functions/function.js';
import { Handle } from '../handle.js';
import type { Target } from '../placement/placement.js';
import type { ServedFunction } from './served-function.js';

const dropped = new EagerError('CANCELLED', 'The command was dropped.');

/** The served function whose batches this call may join. A trace, a tape and any other device need it to run in the session. */
export function batcherFor(
  name: string,
  target: Target | undefined,
  operands: readonly Given[],
  { session, names, trace, tapes }: Context,
): ServedFunction | undefined {
  const served = session.functions.find(name);
  if (!served?.batching || names.find(name) instanceof GraphFunction || trace) return undefined;
  const { placement } = session;
  const isElsewhere = (operand: Given): boolean => operand instanceof Handle && operand.place !== placement.cpu;
  if (placement.choose(target, operands) !== placement.cpu || operands.some(isElsewhere)) return undefined;
  if ([...tapes].some((tape) => tape.follows(operands))) return undefined;
  // A wrong shape is left to the ordinary call, which refuses it before anything runs.
  const suitable = served.function.inputs.every(({ shape: expected }, position) => {
    const found = operands[position]!.shape;
    return !found || !expected || suits(found, expected);
  });
  return suitable ? served : undefined;
}

export async function callBatched(
  served: ServedFunction,
  operands: readonly Given[],
  context: Context,
): Promise<Handle[]> {
  const { task } = context;
  // A payload is only lent until the command settles, and a batch may outlast that.
  const inputs = await allOnServer(context, operands);
  const interest = new AbortController();
  const outputs = await context.waitFor(served.call(inputs, interest.signal)).catch((error: unknown) => {
    interest.abort(dropped);
    // It has run, though with no step of its own, so it halts an asynchronous executor as any other call would.
    task.hasRun = true;
    throw error;
  });
  return outputs.map((output) => context.upload(output, context.session.placement.cpu));
}
