import type { Command, Result } from '../../protocol/commands.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import type { Port } from '../../protocol/ports.js';
import type { Operand } from '../../protocol/schemas.js';
import { didYouMean } from '../../protocol/suggest.js';
import { isRecord } from '../../protocol/validate.js';
import { EagerEmitter } from '../emitter.js';
import { invoke } from '../functions/invoke.js';
import { findFunction, withFunctions } from '../functions/registry.js';
import type { Handle } from '../handle.js';
import { batcherFor, callBatched } from '../serving/batched-call.js';
import type { Context, Handlers } from './context.js';
import { givenAs, shaped, type Given } from './given.js';
import { countOf, deliver } from './outputs.js';

export const callHandlers: Handlers<'call'> = {
  call(command, context) {
    const label = `call ${quote(command.function)}`;
    return labelled(label, () => {
      context.compute();
      return withFunctions(context, [command.function], () => {
        const called = findFunction(context, command.function);
        const target = context.target(command.device);
        const given = inOrder(command.inputs ?? [], called.inputs).map((operand, at) =>
          givenFor(called.inputs[at]!, operand, context),
        );
        const report = reporter(command, called.outputs, context);
        const batcher = batcherFor(command.function, target, given, context);
        const results = batcher
          ? callBatched(batcher, given, context)
          : invoke(called, label, given, new EagerEmitter(context, { target, isCallers: true }));
        return results instanceof Promise ? results.then(report) : report(results);
      });
    });
  },
};

const listOf = (ports: readonly Port[]): string =>
  `(${ports
    .slice(0, 32)
    .map(({ name }) => quote(name))
    .join(', ')})`;

function inOrder(
  inputs: NonNullable<Command<'call'>['inputs']>,
  ports: readonly Port[],
): (Operand | null | undefined)[] {
  if (!Array.isArray(inputs)) {
    checkNames('input', Object.keys(inputs), ports);
    return ports.map(({ name }) => (Object.hasOwn(inputs, name) ? inputs[name] : undefined));
  }
  if (inputs.length === ports.length) return inputs;
  throw invalid(
    `It takes ${ports.length} input${ports.length === 1 ? '' : 's'} ${listOf(ports)}, not ${inputs.length}.`,
  );
}

function checkNames(kind: 'input' | 'output', given: readonly string[], ports: readonly Port[]): void {
  const names = new Set(ports.map(({ name }) => name));
  const unknown = given.find((name) => !names.has(name));
  if (unknown !== undefined) throw invalid(`It has no ${kind} ${quote(unknown)}.${didYouMean(unknown, names)}`);
}

/** An operand for a function's input, whose dtype a bare one takes. */
export function givenFor({ name, dtype, shape }: Port, operand: Operand | null | undefined, context: Context): Given {
  const subject = `The input ${quote(name)}`;
  if (operand == null) throw invalid(`${subject} (${dtype}) is missing.`);
  const declared = shape?.map((size) => (typeof size === 'number' ? size : null));
  return shaped(givenAs(context, operand, dtype, subject), operand, declared);
}

/** Checks `outputs` before anything is queued. Outputs that are asked for by name come in the function's order. */
export function reporter(
  { outputs, fetch, replace }: Pick<Command<'call'>, 'outputs' | 'fetch' | 'replace'>,
  ports: readonly Port[],
  context: Context,
): (results: readonly Handle[]) => () => Result<'call'> {
  if (isRecord(outputs)) {
    checkNames('output', Object.keys(outputs), ports);
    const names = ports.map(({ name }) => name);
    const positions = Object.keys(outputs)
      .map((name) => names.indexOf(name))
      .sort((first, second) => first - second);
    const asked = positions.map((position) => outputs[names[position]!]!);
    return (results) =>
      deliver(
        { outputs: asked, fetch, replace },
        positions.map((position) => results[position]!),
        context,
      );
  }
  const count = countOf(outputs, ports.length);
  if (count > ports.length) throw invalid(`It has the outputs ${listOf(ports)}, and ${count} were asked for.`);
  return (results) => deliver({ outputs, fetch, replace }, results.slice(0, count), context);
}
