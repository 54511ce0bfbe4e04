import type { Command } from '../../protocol/commands.js';
import { isFloat } from '../../protocol/dtypes.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import { findRepeat } from '../../protocol/repeats.js';
import { formatShape, sameShape, type Shape } from '../../protocol/tensor.js';
import { widened } from '../autodiff/rules/widened.js';
import { EagerEmitter, handleOf } from '../emitter.js';
import type { Handle } from '../handle.js';
import { isBare, tensorFromBare } from '../ops/operands.js';
import { unpackedOn } from '../placement/copies.js';
import { clipByNorm, optimizerFor, withRowsOf } from '../variables/optimizers.js';
import { withLocks } from '../variables/update.js';
import { PrivateVariable, Variable } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { givenAs } from './given.js';
import { currentShape, stateOf } from './optimizer-state.js';

const subject = 'optimizer.step';

interface Parameter {
  readonly name: string;
  readonly variable: Variable;
  readonly gradient: Handle;
  readonly state: Variable[];
}

export const optimizerHandlers: Handlers<'optimizer.step'> = {
  'optimizer.step'(command, context) {
    return labelled(subject, async () => {
      context.compute();
      await step(command, context, new EagerEmitter(context, { tapes: [], subject }));
      return () => ({});
    });
  },
};

async function step(command: Command<'optimizer.step'>, context: Context, emitter: EagerEmitter): Promise<void> {
  const optimizer = optimizerFor(command);
  const parameters = parametersOf(command, context, emitter);
  const rate = rateOf(command, context, emitter);
  if (parameters.length === 0) return;
  // Shared state cannot be taken back, so it is made only for a step that will be taken.
  if (optimizer.slots.length > 0) await checkSharedGradients(parameters, context);
  for (const parameter of parameters) {
    for (const slot of optimizer.slots)
      parameter.state.push(await stateOf(parameter.name, parameter.variable, slot, command.state, context));
  }

  await withLocks(
    context,
    parameters.flatMap(({ variable, state }) => [variable, ...state]),
    async (assignAll) => {
      const values = parameters.map((parameter) => valuesOf(parameter, context));
      for (const [position, parameter] of parameters.entries())
        checkShapes(parameter, values[position]!, optimizer.slots, context);
      const updates = await emitter.evaluate(() => {
        emitter.target = undefined;
        const given = parameters.map(({ gradient }) => widened(emitter.term(gradient)));
        const gradients = command.clipNorm ? clipByNorm(given, command.clipNorm) : given;
        return parameters.flatMap(({ variable, state }, position) => {
          emitter.target = context.targetOf(variable.summary);
          const [stored, ...kept] = values[position]!.map((value) => emitter.term(value));
          const weight = widened(stored!);
          const slots = variable.declared?.[0] === null ? kept.map((slot) => withRowsOf(weight, slot)) : kept;
          const next = optimizer.update(weight, gradients[position]!, emitter.term(rate).cast(weight.dtype), slots);
          return [variable, ...state].map((each, at) => [each, handleOf(next[at]!.cast(each.dtype))] as const);
        });
      });
      await assignAll(new Map(updates));
    },
  );
}

function valuesOf({ name, variable, state }: Parameter, context: Context): Handle[] {
  return [variable, ...state].map((each) => {
    const value = context.hold(each.read(context.task));
    if (!value.failure || context.halt) return value;
    throw value.failure.within(`${each === variable ? 'The variable' : 'The state of'} ${quote(name)}`);
  });
}

async function checkSharedGradients(parameters: readonly Parameter[], context: Context): Promise<void> {
  for (const { name, variable, gradient } of parameters) {
    if (variable instanceof PrivateVariable) continue;
    if (!gradient.shape) await context.untilReady(gradient);
    expectShape('gradient', name, gradient.shape!, await currentShape(variable, context));
  }
}

/** The variables that have a gradient. */
function parametersOf(
  { variables, gradients }: Command<'optimizer.step'>,
  context: Context,
  emitter: EagerEmitter,
): Parameter[] {
  if (variables.length !== gradients.length) {
    throw invalid(`There are ${variables.length} variables, but ${gradients.length} gradients.`);
  }
  const named = variables.map((name) => ({ name, variable: context.names.get(name, Variable) }));
  const twice = findRepeat(named, ({ variable }) => variable.identity);
  if (twice) throw invalid(`The variable ${quote(twice.name)} is given twice.`);
  return named.flatMap(({ name, variable }, position) => {
    if (!isFloat(variable.dtype))
      throw invalid(`The variable ${quote(name)} is ${variable.dtype}, and only floats can be trained.`);
    const given = gradients[position];
    if (given == null) return [];
    const gradient = givenAs(context, given, variable.dtype, `The gradient for ${quote(name)}`);
    const target = context.targetOf(variable.summary);
    if (target) context.session.placement.admit(gradient, target, `The gradient for ${quote(name)}`);
    return { name, variable, gradient: unpackedOn(emitter.on(target).resident(gradient), target), state: [] };
  });
}

function rateOf(
  { learningRate, variables }: Command<'optimizer.step'>,
  context: Context,
  emitter: EagerEmitter,
): Handle {
  const operand = context.operand(learningRate);
  const allSingle = variables.every((name) => context.names.get(name, Variable).dtype === 'float32');
  const rate = emitter.resident(
    isBare(operand) ? tensorFromBare(operand, [allSingle ? 'float32' : 'float64']) : operand,
  );
  if (!isFloat(rate.dtype)) throw invalid(`"learningRate" must be a float, not ${rate.dtype}.`);
  context.checkShapes([rate], subject, () => {
    if (rate.shape!.length > 0)
      throw invalid(`"learningRate" must be a scalar, not of shape ${formatShape(rate.shape!)}.`);
  });
  return rate;
}

function checkShapes(
  { name, variable, gradient }: Parameter,
  [weight, ...state]: Handle[],
  slots: readonly string[],
  context: Context,
): void {
  context.checkShapes([gradient, weight, ...state], subject, () => {
    const shape = weight!.shape!;
    expectShape('gradient', name, gradient.shape!, shape);
    for (const [at, slot] of slots.entries()) {
      const found = state[at]!.shape!;
      const hasGrown = variable.declared?.[0] === null && found[0]! < shape[0]!;
      expectShape(slot, name, hasGrown ? found.with(0, shape[0]!) : found, slot === 'step' ? [] : shape);
    }
  });
}

function expectShape(what: string, name: string, found: Shape, expected: Shape): void {
  if (sameShape(found, expected)) return;
  throw invalid(
    `The ${what} for ${quote(name)} has the shape ${formatShape(found)}, but must have ${formatShape(expected)}.`,
  );
}
