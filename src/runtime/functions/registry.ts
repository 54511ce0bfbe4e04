/** Finds functions by name, and gives them names. */
import type { FunctionSignature } from '../../protocol/commands.js';
import { EagerError } from '../../protocol/errors.js';
import type { Context } from '../commands/context.js';
import { aborted } from '../task.js';
import { GraphFunction } from './function.js';

/** The session's own go before the tenant's. The function is kept until the handler has returned. */
export function findFunction(context: Context, name: string): GraphFunction {
  const served = context.names.find(name) instanceof GraphFunction ? undefined : context.session.functions.find(name);
  return context.hold(served?.function ?? context.names.get(name, GraphFunction));
}

/** Runs `use` once `findFunction` would give the latest of these. Only a task that is not the chief has to wait for that. */
export function withFunctions<Result>(
  context: Context,
  names: readonly string[],
  use: () => Result | Promise<Result>,
): Result | Promise<Result> {
  const { functions } = context.session;
  if (!functions.isMirror) return use();
  const served = names.filter((name) => !(context.names.find(name) instanceof GraphFunction));
  if (served.length === 0) return use();
  if (context.halt) {
    // Nothing waits on a halted executor, and with no copy there is no telling whether the name is known.
    if (served.some((name) => !functions.find(name))) throw aborted(context.halt);
    return use();
  }
  const lookups = served.map((name) =>
    functions.lookFor(name).catch((error: unknown) => {
      // `findFunction` says that in the session's terms.
      if (!(error instanceof EagerError && error.code === 'NOT_FOUND')) throw error;
    }),
  );
  return context.waitFor(Promise.all(lookups)).then(use);
}

/** Takes over the reference. A function belongs to the session, even when it is made inside a trace. */
export function bindFunction(
  context: Context,
  name: string,
  made: GraphFunction,
  replace: boolean | null | undefined,
): FunctionSignature {
  const { session, shared, task } = context;
  const { weightBytes } = made.model;
  const refusal = session.quota.refusal(weightBytes);
  if (refusal) {
    made.release();
    throw refusal;
  }
  session.countFunction(weightBytes);
  made.onFreed = () => session.countFunction(-weightBytes);
  shared.names.bind(task, name, made, replace);
  return functionSignature(name, made);
}

export function functionSignature(name: string, { inputs, outputs, variableNames }: GraphFunction): FunctionSignature {
  return { name, inputs, outputs, variables: variableNames };
}
