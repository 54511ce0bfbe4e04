/** Changes several variables at once, private and shared alike. */
import type { Context } from '../commands/context.js';
import { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { PrivateVariable, SharedVariable, type Variable } from './variable.js';

/**
 * Runs `update` with the locks of the shared variables, once everything before the command has succeeded. It joins the
 * lines for all of them at one moment, so two updates wait for each other in only one direction.
 */
export async function withLocks<Result>(
  context: Context,
  variables: readonly Variable[],
  update: () => Promise<Result>,
): Promise<Result> {
  const values = new Set(variables.flatMap((variable) => (variable instanceof SharedVariable ? variable.value : [])));
  if (values.size === 0) return update();
  await context.catchUp();
  // A slow operand would otherwise hold up every other caller of these variables.
  await context.untilOperandsReady();
  const places = [...values].map((value) => value.queueForLock());
  try {
    await context.waitFor(Promise.all(places.map(({ turn }) => turn)));
    return await update();
  } finally {
    for (const { unlock } of places) unlock();
  }
}

/** A shared variable changes only when the server has its new bytes, and those of all the others. */
export async function assignAll(context: Context, values: ReadonlyMap<Variable, Handle>): Promise<void> {
  // A value that was computed elsewhere goes home first, since that can be refused.
  const emitter = new EagerEmitter(context, { tapes: [] });
  const own = [...values].flatMap(([variable, handle]) =>
    variable instanceof PrivateVariable ? { variable, handle: emitter.beside(handle, variable.summary) } : [],
  );
  const shared = [...values].flatMap(([variable, handle]) =>
    variable instanceof SharedVariable ? { variable, handle } : [],
  );
  if (shared.length > 0) {
    const tensors = await context.fetch(shared.map(({ handle }) => handle));
    context.session.sharedVariables.update(
      new Map(shared.map(({ variable }, at) => [variable.identity, tensors[at]!])),
    );
    for (const { variable, handle } of shared)
      if (!handle.failure && handle.place === handle.device) handle.device.remember(variable.identity, handle.id);
  }
  for (const { variable, handle } of own) variable.assign(context.task, handle);
}
