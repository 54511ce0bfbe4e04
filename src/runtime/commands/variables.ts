import type { Command } from '../../protocol/commands.js';
import { isInteger, type Dtype } from '../../protocol/dtypes.js';
import { EagerError, invalid, quote, within } from '../../protocol/errors.js';
import type { Operand } from '../../protocol/schemas.js';
import { copyOf, elementCount, formatShape, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { elementsOf } from '../../protocol/values.js';
import { EagerEmitter, handleOf } from '../emitter.js';
import { Handle } from '../handle.js';
import { isBare, tensorFromBare } from '../ops/operands.js';
import { appended, checkShapes, combined, formatDeclared, withRows, type Mode } from '../variables/assignment.js';
import type { SharedValue } from '../variables/shared.js';
import { assignAll, withLocks } from '../variables/update.js';
import { fits, PrivateVariable, SharedVariable, Variable, type DeclaredShape } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { describeHandle, valueOf } from './tensors.js';

type Given = Handle | HostTensor;

export const variableHandlers: Handlers<'variable.create' | 'variable.assign'> = {
  async 'variable.create'(command, context) {
    const { name, shared, replace } = command;
    const subject = `variable.create ${quote(name)}`;
    try {
      context.compute();
      context.names.checkFree(name, replace);
      const [variable, created] =
        shared == null ? [createPrivate(command, context, subject), true] : await attach(shared, command, context);
      context.names.bind(context.task, name, variable, replace);
      const { summary } = variable;
      return () => ({ ...describeHandle(name, summary), created });
    } catch (error) {
      throw within(subject, error);
    }
  },

  async 'variable.assign'(command, context) {
    const subject = `variable.assign ${quote(command.name)}`;
    try {
      context.compute();
      await assign(command, context, new EagerEmitter(context, { tapes: [], subject }));
      return () => ({});
    } catch (error) {
      throw within(subject, error);
    }
  },
};

/** A bare value cannot show every shape: a number fills a variable of one element, and `[]` one with no rows. */
function shaped(value: Given, operand: Operand, declared: DeclaredShape | null | undefined): Given {
  if (value instanceof Handle || !declared || !isBare(operand) || value.shape.length > 1) return value;
  const shape = declared.map((size) => size ?? value.data.length);
  const fills = (value.shape.length === 0 || value.data.length === 0) && elementCount(shape) === value.data.length;
  return fills ? { ...value, shape } : value;
}

function checkFirstValue(shape: Shape, declared: DeclaredShape | null | undefined): void {
  if (!declared || fits(shape, declared)) return;
  throw invalid(`"shape" is ${formatDeclared(declared)}, but the value has the shape ${formatShape(shape)}.`);
}

function createPrivate(
  { value: operand, dtype, shape, device }: Command<'variable.create'>,
  context: Context,
  subject: string,
): Variable {
  if (operand == null) throw invalid('It needs a "value", or the "shared" name of a variable to attach to.');
  const emitter = new EagerEmitter(context, { device: context.device(device), tapes: [], subject });
  const first = emitter.fresh(shaped(valueOf(context, operand, dtype), operand, shape));
  context.checkShapes([first], subject, () => checkFirstValue(first.shape!, shape));
  return new PrivateVariable(first, shape ?? undefined);
}

/** The server's own copy of a value. */
async function onServer(context: Context, value: Given): Promise<HostTensor> {
  const [fetched] = await context.fetch(value instanceof Handle ? [value] : []);
  return fetched ?? copyOf(value as HostTensor);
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
    ? formatDeclared(declared) === formatDeclared(existing.declared)
    : !shape || fits(shape, existing.declared);
  if (sameShape && (dtype ?? own) === own) return;
  const [actual, asked] = [
    `${own} ${formatDeclared(existing.declared)}`,
    `${dtype ?? own} ${formatDeclared(declared ?? shape ?? existing.declared)}`,
  ];
  throw new EagerError(
    'FAILED_PRECONDITION',
    `The shared variable ${quote(existing.name)} is ${actual}, not ${asked}.`,
  );
}

async function assign(command: Command<'variable.assign'>, context: Context, emitter: EagerEmitter): Promise<void> {
  const variable = context.names.get(command.name, Variable);
  const mode = command.mode ?? 'set';
  const operand = context.operand(command.value);
  let value = isBare(operand) ? tensorFromBare(operand, [variable.dtype]) : operand;
  if (value.dtype !== variable.dtype)
    throw invalid(`The value is ${value.dtype}, but the variable is ${variable.dtype}.`);
  const indices = command.indices == null ? undefined : indicesOf(context, command.indices, mode);
  if (mode === 'set' && !indices) value = shaped(value, command.value, variable.declared);

  await withLocks(context, [variable], async () => {
    if (variable instanceof SharedVariable && (indices || mode === 'set' || mode === 'append')) {
      return assignOnServer(variable, mode, value, indices, context, emitter);
    }
    // A plain `set` does not use the old value, so it also mends a variable that was lost with its engine.
    const current = mode === 'set' && !indices ? undefined : context.hold(variable.read());
    const [given, rows] = [
      current ? emitter.resident(value) : emitter.fresh(value),
      indices && emitter.resident(indices),
    ];
    const checked = () => ({
      declared: variable.declared ?? given.shape!,
      current: current?.shape,
      value: given.shape!,
      indices: rows?.shape,
    });
    context.checkShapes([current ?? variable.read(), given, rows], emitter.subject!, () =>
      checkShapes(mode, checked()),
    );
    const next = await emitter.evaluate(() => {
      if (!current) return given;
      const [old, change] = [emitter.term(current), emitter.term(given)];
      if (mode === 'append') return handleOf(appended(old, variable.declared?.length ?? old.rank, change));
      return handleOf(
        rows ? withRows(old, mode, emitter.term(rows), change) : combined(old, mode as 'add' | 'sub', change),
      );
    });
    await assignAll(context, new Map([[variable, next]]));
  });
}

function indicesOf(context: Context, given: Operand, mode: Mode): Given {
  if (mode === 'append') throw invalid('"append" takes no "indices".');
  const operand = context.operand(given);
  const indices = isBare(operand) ? tensorFromBare(operand, ['int64']) : operand;
  if (!isInteger(indices.dtype)) throw invalid(`"indices" must be integers, not ${indices.dtype}.`);
  return indices;
}

/** Moves only the value, or the rows that change, and leaves the rest of the variable where it is. */
async function assignOnServer(
  variable: SharedVariable,
  mode: Mode,
  given: Given,
  givenIndices: Given | undefined,
  context: Context,
  emitter: EagerEmitter,
): Promise<void> {
  const { declared, value: shared } = variable;
  const current = shared.layout.shape;
  const update = (change: Parameters<SharedValue['update']>[0]) =>
    context.session.sharedVariables.update(new Map([[shared, change]]));
  if (!givenIndices || mode === 'append') {
    const value = await onServer(context, given);
    checkShapes(mode, { declared, current, value: value.shape, indices: undefined });
    const asRows = value.shape.length < current.length ? [1, ...value.shape] : value.shape;
    return update(mode === 'set' ? value : { values: { ...value, shape: asRows }, rows: undefined });
  }

  const indices = await onServer(context, givenIndices);
  const value = emitter.term(emitter.resident(given));
  checkShapes(mode, { declared, current, value: await emitter.evaluate(() => value.shape), indices: indices.shape });
  const places = new Map<number, number>();
  const order = elementsOf(indices).map((index) => {
    const row = Number(index) < 0 ? Number(index) + current[0]! : Number(index);
    if (row < 0 || row >= current[0]!) throw invalid(`There is no row ${index}: the variable has ${current[0]}.`);
    if (!places.has(row)) places.set(row, places.size);
    return places.get(row)!;
  });
  const rows = [...places.keys()];
  const old = emitter.term(context.hold(variable.read()));
  const changed = await emitter.evaluate(() =>
    withRows(old.op('Gather', [rows]), mode, old.constant(order, 'int64'), value),
  );
  update({ values: await onServer(context, handleOf(changed)), rows });
}
