/** A session's call of a served function, as part of a batch. */
import { EagerError } from '../../protocol/errors.js';
import { copyOf } from '../../protocol/tensor.js';
import type { Context } from '../commands/context.js';
import type { Given } from '../commands/given.js';
import type { Device } from '../devices/device.js';
import { GraphFunction } from '../functions/function.js';
import { Handle } from '../handle.js';
import type { ServedFunction } from './served-function.js';

const dropped = new EagerError('CANCELLED', 'The command was dropped.');

/** The served function whose batches this call may join. A trace and a tape both need it to run in the session. */
export function batcherFor(
  name: string,
  operands: readonly Given[],
  { session, names, trace, tapes }: Context,
): ServedFunction | undefined {
  const served = session.functions.find(name);
  if (!served?.batching || names.find(name) instanceof GraphFunction || trace) return undefined;
  return [...tapes].some((tape) => tape.follows(operands)) ? undefined : served;
}

export async function callBatched(
  served: ServedFunction,
  operands: readonly Given[],
  device: Device,
  context: Context,
): Promise<Handle[]> {
  const fetched = await context.fetch(operands.filter((operand) => operand instanceof Handle));
  // A payload is only lent until the command settles, and a batch may outlast that.
  const inputs = operands.map((operand) => (operand instanceof Handle ? fetched.shift()! : copyOf(operand)));
  const interest = new AbortController();
  const outputs = await context.waitFor(served.call(inputs, interest.signal)).catch((error: unknown) => {
    interest.abort(dropped);
    throw error;
  });
  return outputs.map((output) => context.upload(output, device));
}
