import type { Command } from '../../protocol/commands.js';
import { isInteger } from '../../protocol/dtypes.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import type { Operand } from '../../protocol/schemas.js';
import { elementsOf } from '../../protocol/values.js';
import { forward, operandOn } from '../cluster/forward.js';
import { EagerEmitter, handleOf } from '../emitter.js';
import { isBare, tensorFromBare } from '../ops/operands.js';
import { appended, checkShapes, combined, withRows, type Mode } from '../variables/assignment.js';
import { RemoteVariable } from '../variables/remote-variable.js';
import type { SharedValue } from '../variables/shared.js';
import { withLocks } from '../variables/update.js';
import { SharedVariable, Variable } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { givenAs, onServer, shaped, type Given } from './given.js';

export const assignmentHandlers: Handlers<'variable.assign'> = {
  'variable.assign'(command, context) {
    const subject = `variable.assign ${quote(command.name)}`;
    return labelled(subject, async () => {
      context.compute();
      await assign(command, context, new EagerEmitter(context, { tapes: [], subject }));
      return () => ({});
    });
  },
};

async function assign(command: Command<'variable.assign'>, context: Context, emitter: EagerEmitter): Promise<void> {
  const variable = context.names.get(command.name, Variable);
  const mode = command.mode ?? 'set';
  let value = givenAs(context, command.value, variable.dtype, 'The value');
  emitter.target = context.targetOf(variable.summary);
  if (emitter.target) context.session.placement.admit(value, emitter.target, 'The value');
  const indices = command.indices == null ? undefined : indicesOf(context, command.indices, mode);
  if (mode === 'set' && !indices) value = shaped(value, command.value, variable.declared);
  // What can be refused is refused before any waiting, where it would halt an asynchronous executor.
  const isShared = variable instanceof SharedVariable || variable instanceof RemoteVariable;
  if (isShared && variable.summary.shape && value.shape && (!indices || indices.shape)) {
    const { declared, summary } = variable;
    checkShapes(mode, { declared, current: summary.shape, value: value.shape, indices: indices?.shape });
  }
  if (variable instanceof RemoteVariable) return assignThere(context.hold(variable), mode, value, indices, context);

  await withLocks(context, [variable], async (assignAll) => {
    if (variable instanceof SharedVariable && (indices || mode === 'set' || mode === 'append')) {
      return assignOnServer(variable, mode, value, indices, context, emitter);
    }
    // A plain `set` does not use the old value, so it also mends a variable that was lost with its engine.
    const current = mode === 'set' && !indices ? undefined : context.hold(variable.read(context.task));
    const given = current ? emitter.resident(value) : emitter.fresh(value);
    const rows = indices && emitter.resident(indices);
    const checked = () => ({
      declared: variable.declared ?? given.shape!,
      current: current?.shape,
      value: given.shape!,
      indices: rows?.shape,
    });
    context.checkShapes([current ?? variable.read(context.task), given, rows], emitter.subject!, () =>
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
    await assignAll(new Map([[variable, next]]));
  });
}

function indicesOf(context: Context, given: Operand, mode: Mode): Given {
  if (mode === 'append') throw invalid('"append" takes no "indices".');
  const operand = context.operand(given);
  const indices = isBare(operand) ? tensorFromBare(operand, ['int64']) : operand;
  if (!isInteger(indices.dtype)) throw invalid(`"indices" must be integers, not ${indices.dtype}.`);
  return indices;
}

/** The variable's task does it all, so no lock is held across the network. */
async function assignThere(
  { device, attachment, identity }: RemoteVariable,
  mode: Mode,
  given: Given,
  rows: Given | undefined,
  context: Context,
): Promise<void> {
  const [value, indices] = [given, rows].map((operand) => operand && operandOn(context, device, operand));
  const fields = ([name]: string[]) => ({ name, mode, value, indices });
  await context.catchUp();
  context.task.hasRun = true;
  await forward(context, device, { type: 'variable.assign', guests: [attachment], fields });
  identity.assigned();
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
    context.session.tenant.variables.update(new Map([[shared, change]]));
  if (!givenIndices || mode === 'append') {
    const value = await onServer(context, given);
    checkShapes(mode, { declared, current, value: value.shape, indices: undefined });
    const asRows = value.shape.length < current.length ? [1, ...value.shape] : value.shape;
    return update(mode === 'set' ? value : { values: { ...value, shape: asRows }, rows: undefined });
  }

  const indices = await onServer(context, givenIndices);
  const value = emitter.term(emitter.resident(given));
  checkShapes(mode, {
    declared,
    current,
    value: await emitter.evaluate(() => value.fixedShape),
    indices: indices.shape,
  });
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
