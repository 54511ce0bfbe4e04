import type { Command } from '../../protocol/commands.js';
import { EagerError, exhausted, invalid, labelled, quote } from '../../protocol/errors.js';
import { maximumTraceDepth } from '../../protocol/limits.js';
import { findRepeat } from '../../protocol/repeats.js';
import { finishTrace } from '../functions/finish-trace.js';
import { GraphFunction } from '../functions/function.js';
import { bindFunction } from '../functions/registry.js';
import { isUnnamed, withSymbols } from '../functions/symbols.js';
import { Trace } from '../functions/trace.js';
import type { Context, Handlers } from './context.js';

// Each of these waits for the commands before it, so that no failure can take back a trace's start or its end.
export const traceHandlers: Handlers<'trace.start' | 'trace.end' | 'trace.abort'> = {
  'trace.start'(command, context) {
    const { session, executor } = context;
    return labelled(`trace.start ${quote(command.name)}`, async () => {
      context.compute();
      checkStart(command, context);
      await context.catchUp();
      const trace = (executor.trace = new Trace(command.name, session, executor, context.trace));
      trace.replaces = command.replace ?? false;
      declareInputs(trace, command, context);
      return () => ({});
    });
  },

  'trace.end'({ outputs }, context) {
    const { trace } = context;
    if (!trace) throw new EagerError('FAILED_PRECONDITION', 'trace.end: No trace is open on this executor.');
    return labelled(`trace.end ${quote(trace.functionName)}`, async () => {
      context.compute();
      const results = (outputs ?? []).map((name) => [name, context.tensor(name)] as const);
      await context.catchUp();
      for (const [, handle] of results) await context.untilReady(handle);
      const callable = await context.waitFor(finishTrace(trace, results));
      const signature = bindFunction(context, trace.functionName, new GraphFunction(callable), trace.replaces);
      trace.close();
      return () => signature;
    });
  },

  async 'trace.abort'({ name }, context) {
    const trace = context.trace?.chain.find(({ functionName }) => functionName === (name ?? functionName));
    // On a halted executor nothing is under way.
    if (trace && !context.halt) await context.catchUp();
    trace?.close();
    return () => ({});
  },
};

/** A trace that cannot take its inputs does not stay open. */
function declareInputs(trace: Trace, { inputs }: Command<'trace.start'>, { shared, task }: Context): void {
  try {
    for (const { name, dtype, shape } of inputs ?? []) {
      const input = trace.input(name, dtype, withSymbols(shape.map((size) => (isUnnamed(size) ? null : size))));
      trace.inputs.push([name, trace.find(input)!]);
      shared.namesIn(trace).bind(task, name, input.claim(), false);
    }
  } catch (error) {
    trace.close();
    throw error;
  }
}

function checkStart({ name, inputs, replace }: Command<'trace.start'>, { trace, shared }: Context): void {
  shared.names.checkFree(name, replace);
  const open = trace?.chain ?? [];
  if (open.some(({ functionName }) => functionName === name)) {
    throw new EagerError(
      'FAILED_PRECONDITION',
      'A trace of that name is open. End it, or abandon it with trace.abort.',
    );
  }
  if (open.length >= maximumTraceDepth) throw exhausted(`Traces may nest ${maximumTraceDepth} deep.`);
  const twice = inputs && findRepeat(inputs, ({ name }) => name);
  if (twice) throw invalid(`"inputs" has the name ${quote(twice.name)} twice.`);
}
