import type { Command } from '../../protocol/commands.js';
import type { Dtype } from '../../protocol/dtypes.js';
import { EagerError, invalid, labelled, quote } from '../../protocol/errors.js';
import { formatDimensions } from '../../protocol/ports.js';
import { formatShape, type HostTensor, type Shape } from '../../protocol/tensor.js';
import type { StoredTensor } from '../../storage/checkpoints/checkpoint.js';
import { dtypeOf, Loader } from '../checkpoints/loader.js';
import { storedIn, withCheckpoint } from '../checkpoints/reading.js';
import { operandOn } from '../cluster/forward.js';
import { homeOf } from '../cluster/homes.js';
import { RemoteDevice } from '../cluster/remote-device.js';
import { taskOf } from '../devices/device-names.js';
import type { Device } from '../devices/device.js';
import { EagerEmitter } from '../emitter.js';
import { isBare } from '../ops/operands.js';
import { attachThere, type RemoteVariable } from '../variables/remote-variable.js';
import type { SharedValue } from '../variables/shared.js';
import {
  fits,
  PrivateVariable,
  RestoredVariable,
  SharedVariable,
  Variable,
  type DeclaredShape,
} from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { onServer, shaped, type Given } from './given.js';
import { describeHandle, valueOf } from './tensors.js';

export const variableHandlers: Handlers<'variable.create'> = {
  'variable.create'(command, context) {
    const { name, shared, replace } = command;
    const subject = `variable.create ${quote(name)}`;
    return labelled(subject, async () => {
      context.computeOutsideTraces('A trace uses variables, but makes none. Create it before trace.start.');
      context.names.checkFree(name, replace);
      if (shared == null && command.deleteWith != null) throw invalid('"deleteWith" is for a "shared" variable.');
      if (command.value != null && command.restore) throw invalid('It takes "value" or "restore", not both.');
      const [variable, created, shape]: Attached =
        shared == null
          ? [await createPrivate(command, context, subject), true]
          : await attach(shared, command, context);
      context.names.bind(context.task, name, variable, replace);
      const { summary } = variable;
      const declaredShape = shared == null ? undefined : variable.declared;
      return () => ({ ...describeHandle(name, summary), shape: summary.shape ?? shape, created, declaredShape });
    });
  },
};

function checkFirstValue(shape: Shape, declared: DeclaredShape | null | undefined): void {
  if (!declared || fits(shape, declared)) return;
  throw invalid(`"shape" is ${formatDimensions(declared)}, but the value has the shape ${formatShape(shape)}.`);
}

/** Gives `load` the stored tensor, once that is known to suit the command. */
function restoring<Value>(
  { restore, dtype, shape }: Command<'variable.create'>,
  context: Context,
  load: (loader: Loader, stored: StoredTensor) => Promise<Value>,
): Promise<Value> {
  const { uri, tensor } = restore!;
  return labelled(`restoring from ${quote(uri)}`, () =>
    withCheckpoint(context, uri, async (checkpoint) => {
      const stored = storedIn(checkpoint, tensor);
      if (dtype && dtype !== dtypeOf(stored)) throw invalid(`"dtype" is ${dtype}, but the value is ${stored.dtype}.`);
      checkFirstValue(stored.shape, shape);
      const loader = new Loader(context, [stored]);
      const value = await load(loader, stored);
      await loader.finish();
      return value;
    }),
  );
}

async function createPrivate(
  command: Command<'variable.create'>,
  context: Context,
  subject: string,
): Promise<Variable> {
  const { value: operand, restore, dtype, shape, device } = command;
  if (restore) {
    const target = context.target(device) ?? context.session.placement.default;
    const first = await restoring(command, context, (loader, stored) => loader.toDevice(stored, target));
    return new RestoredVariable(first, shape ?? undefined);
  }
  if (operand == null)
    throw invalid('It needs a "value", a "restore", or the "shared" name of a variable to attach to.');
  const emitter = new EagerEmitter(context, { target: context.target(device), tapes: [], subject });
  const value = shaped(valueOf(context, operand, dtype), operand, shape);
  const first = await emitter.evaluate(() => emitter.fresh(value));
  context.checkShapes([first], subject, () => checkFirstValue(first.shape!, shape));
  return new PrivateVariable(first, shape ?? undefined);
}

type Attached = [variable: Variable, created: boolean, shape?: Shape];

async function attach(name: string, command: Command<'variable.create'>, context: Context): Promise<Attached> {
  const { value: operand, restore, dtype, shape, deleteWith } = command;
  const owner = deleteWith == null ? undefined : context.names.get(deleteWith, Variable);
  const device = await homeOf(context, {
    kind: 'variables',
    name,
    device: command.device,
    mayCreate: (operand ?? restore) != null,
  });
  if (owner && (owner instanceof PrivateVariable || taskOf(owner.summary.place) !== taskOf(device))) {
    throw invalid(`"deleteWith" must be a shared variable on ${taskOf(device)}.`);
  }
  const attachWith = async (restored?: HostTensor): Promise<Attached> => {
    if (device instanceof RemoteDevice) {
      // A bare value takes the dtype of a variable that exists, which only its task knows.
      const given = restored ?? (operand == null ? undefined : context.operand(operand));
      const value = given === undefined || isBare(given) ? given : operandOn(context, device, given);
      return attachThere(context, device, { shared: name, value, dtype, shape }, owner as RemoteVariable | undefined);
    }
    const attached = await attachHere(name, device, command, restored, context);
    (owner as SharedVariable | undefined)?.value.dependents.add(attached[0].value);
    return attached;
  };
  // The checkpoint counts only at creation, so one that exists needs no file.
  return attachWith().catch(async (error: unknown) => {
    if (!restore || !(error instanceof EagerError) || error.reason !== 'NAME_UNKNOWN') throw error;
    return attachWith(await restoring(command, context, (loader, stored) => loader.toServer(stored)));
  });
}

async function attachHere(
  name: string,
  device: Device,
  { value: operand, dtype, shape }: Command<'variable.create'>,
  restored: HostTensor | undefined,
  context: Context,
): Promise<[SharedVariable, created: boolean]> {
  const registry = context.session.tenant.variables;
  let value: Given | undefined = restored;
  if (operand != null) {
    const known = registry.find(name);
    const matched = dtype ?? (isBare(operand) && typeof operand !== 'string' ? known?.layout.dtype : undefined);
    value = shaped(valueOf(context, operand, matched), operand, shape ?? known?.declared);
    if (value.shape) checkFirstValue(value.shape, shape);
    if (!known || !value.shape) value = await onServer(context, value);
    checkFirstValue(value.shape!, shape);
  }
  // Another session may have created it meanwhile.
  if (value && !registry.find(name)) {
    return [new SharedVariable(registry.create(name, shape ?? value.shape!, value as HostTensor), device), true];
  }
  const existing = registry.get(name);
  checkSame(existing, value?.dtype ?? dtype, shape, value?.shape);
  return [new SharedVariable(existing, device), false];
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
  const actual = `${own} ${formatDimensions(existing.declared)}`;
  const asked = `${dtype ?? own} ${formatDimensions(declared ?? shape ?? existing.declared)}`;
  throw new EagerError(
    'FAILED_PRECONDITION',
    `The shared variable ${quote(existing.name)} is ${actual}, not ${asked}.`,
  );
}
