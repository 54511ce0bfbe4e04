import type { Command } from '../../protocol/commands.js';
import type { Dtype } from '../../protocol/dtypes.js';
import { EagerError, invalid, labelled, quote } from '../../protocol/errors.js';
import { formatDimensions } from '../../protocol/ports.js';
import { formatShape, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { EagerEmitter } from '../emitter.js';
import { isBare } from '../ops/operands.js';
import type { SharedValue } from '../variables/shared.js';
import { fits, PrivateVariable, SharedVariable, type DeclaredShape, type Variable } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { onServer, shaped, type Given } from './given.js';
import { describeHandle, valueOf } from './tensors.js';

export const variableHandlers: Handlers<'variable.create'> = {
  'variable.create'(command, context) {
    const { name, shared, replace } = command;
    const subject = `variable.create ${quote(name)}`;
    return labelled(subject, async () => {
      context.compute();
      if (context.trace)
        throw new EagerError(
          'FAILED_PRECONDITION',
          'A trace uses variables, but makes none. Create it before trace.start.',
        );
      context.names.checkFree(name, replace);
      const [variable, created] =
        shared == null
          ? [await createPrivate(command, context, subject), true]
          : await attach(shared, command, context);
      context.names.bind(context.task, name, variable, replace);
      const { summary } = variable;
      return () => ({ ...describeHandle(name, summary), created });
    });
  },
};

function checkFirstValue(shape: Shape, declared: DeclaredShape | null | undefined): void {
  if (!declared || fits(shape, declared)) return;
  throw invalid(`"shape" is ${formatDimensions(declared)}, but the value has the shape ${formatShape(shape)}.`);
}

async function createPrivate(
  { value: operand, dtype, shape, device }: Command<'variable.create'>,
  context: Context,
  subject: string,
): Promise<Variable> {
  if (operand == null) throw invalid('It needs a "value", or the "shared" name of a variable to attach to.');
  const emitter = new EagerEmitter(context, { target: context.target(device), tapes: [], subject });
  const value = shaped(valueOf(context, operand, dtype), operand, shape);
  const first = await emitter.evaluate(() => emitter.fresh(value));
  context.checkShapes([first], subject, () => checkFirstValue(first.shape!, shape));
  return new PrivateVariable(first, shape ?? undefined);
}

async function attach(
  name: string,
  command: Command<'variable.create'>,
  context: Context,
): Promise<[Variable, created: boolean]> {
  const { value: operand, dtype, shape } = command;
  const registry = context.session.sharedVariables;
  const device = context.device(command.device);
  let existing = operand == null ? registry.get(name) : registry.find(name);
  let value: Given | undefined;
  if (operand != null) {
    const matched = dtype ?? (isBare(operand) && typeof operand !== 'string' ? existing?.layout.dtype : undefined);
    value = shaped(valueOf(context, operand, matched), operand, shape ?? existing?.declared);
    if (value.shape) checkFirstValue(value.shape, shape);
    if (!existing || !value.shape) value = await onServer(context, value);
    checkFirstValue(value.shape!, shape);
    // Another session may have created it meanwhile.
    existing = registry.find(name);
    if (!existing)
      return [new SharedVariable(registry.create(name, shape ?? value.shape!, value as HostTensor), device), true];
  }
  checkSame(existing!, value?.dtype ?? dtype, shape, value?.shape);
  return [new SharedVariable(existing!, device), false];
}

function checkSame(
  existing: SharedValue,
  dtype: Dtype | null | undefined,
  declared: DeclaredShape | null | undefined,
  shape: Shape | undefined,
): void {
  const own = existing.layout.dtype;
  const sameShape = declared
    ? formatDimensions(declared) === formatDimensions(existing.declared)
    : !shape || fits(shape, existing.declared);
  if (sameShape && (dtype ?? own) === own) return;
  const [actual, asked] = [
    `${own} ${formatDimensions(existing.declared)}`,
    `${dtype ?? own} ${formatDimensions(declared ?? shape ?? existing.declared)}`,
  ];
  throw new EagerError(
    'FAILED_PRECONDITION',
    `The shared variable ${quote(existing.name)} is ${actual}, not ${asked}.`,
  );
}
