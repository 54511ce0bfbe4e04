/** Finds functions by name, and gives them names. */
import type { FunctionSignature } from '../../protocol/commands.js';
import { exhausted } from '../../protocol/errors.js';
import type { Context } from '../commands/context.js';
import { GraphFunction } from './function.js';

/** The session's own go before the tenant's. The function is kept until the handler has returned. */
export function findFunction(context: Context, name: string): GraphFunction {
  const served = context.names.find(name) instanceof GraphFunction ? undefined : context.session.functions.find(name);
  return context.hold(served?.function ?? context.names.get(name, GraphFunction));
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
  const { sessionBytes } = session.limits;
  if (session.bytes + weightBytes > sessionBytes) {
    made.release();
    throw exhausted(`The session would hold more than ${sessionBytes} bytes (--max-session-bytes).`);
  }
  session.functionBytes += weightBytes;
  made.onFreed = () => (session.functionBytes -= weightBytes);
  shared.names.bind(task, name, made, replace);
  return signatureOf(name, made);
}

export function signatureOf(name: string, { inputs, outputs, variableNames }: GraphFunction): FunctionSignature {
  return { name, inputs, outputs, variables: variableNames };
}
