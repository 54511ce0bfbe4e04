/** Changes several variables at once: private and shared alike, on this task and on others. */
import { getOrInsert } from '../../protocol/maps.js';
import { forward, operandOn } from '../cluster/forward.js';
import type { Context } from '../commands/context.js';
import { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { RemoteVariable } from './remote-variable.js';
import type { SharedValue } from './shared.js';
import { PrivateVariable, SharedVariable, type Variable } from './variable.js';

export type AssignAll = (values: ReadonlyMap<Variable, Handle>) => Promise<void>;

/** The locks of one task's shared variables. */
interface Lock {
  /** Sends the values to the task, and gives what then assigns them. */
  readonly assign: (values: ReadonlyMap<Variable, Handle>) => () => Promise<void>;
  release(): void;
}

let lockCount = 0;

/**
 * Runs `update` with the locks of the shared variables, once everything before the command has succeeded. Tasks are taken in
 * the order of their names, so two updates wait for each other in only one direction.
 */
export async function withLocks<Result>(
  context: Context,
  variables: readonly Variable[],
  update: (assignAll: AssignAll) => Promise<Result>,
): Promise<Result> {
  const byTask = new Map<string, Variable[]>();
  for (const variable of variables.filter((each) => !(each instanceof PrivateVariable))) {
    const task = variable instanceof RemoteVariable ? variable.device.task.name : context.session.remote.cluster.name;
    getOrInsert(byTask, task, () => []).push(context.hold(variable));
  }
  const locks: Lock[] = [];
  if (byTask.size === 0) return update((values) => assignAll(context, locks, values));

  await context.catchUp();
  // A slow operand would otherwise hold up every other caller of these variables.
  await context.untilOperandsReady();
  try {
    for (const task of [...byTask.keys()].sort()) {
      const group = byTask.get(task)!;
      const isRemote = group[0] instanceof RemoteVariable;
      locks.push(
        await (isRemote ? lockThere(context, group as RemoteVariable[]) : lockHere(context, group as SharedVariable[])),
      );
    }
    return await update((values) => assignAll(context, locks, values));
  } finally {
    for (const lock of locks) lock.release();
  }
}

/** Joins the lines for all of the locks at one moment. It gives what unlocks them. */
export async function acquire(context: Context, values: ReadonlySet<SharedValue>): Promise<() => void> {
  const places = [...values].map((value) => value.queueForLock());
  const release = (): void => places.forEach(({ unlock }) => unlock());
  await context.waitFor(Promise.all(places.map(({ turn }) => turn))).catch((error: unknown) => {
    release();
    throw error;
  });
  return release;
}

async function lockHere(context: Context, variables: readonly SharedVariable[]): Promise<Lock> {
  return {
    release: await acquire(context, new Set(variables.map(({ value }) => value))),
    assign: (values) => () => assignHere(context, new Map(variables.map((each) => [each.identity, values.get(each)!]))),
  };
}

/** A shared variable changes only when the server has its new bytes, and those of all the others. */
export async function assignHere(context: Context, values: ReadonlyMap<SharedValue, Handle>): Promise<void> {
  const tensors = await context.fetch([...values.values()]);
  context.session.tenant.variables.update(new Map([...values.keys()].map((value, at) => [value, tensors[at]!])));
  for (const [value, handle] of values) {
    if (!handle.failure && handle.place === handle.device) handle.device.remember?.(value, handle.id);
  }
}

async function lockThere(context: Context, variables: readonly RemoteVariable[]): Promise<Lock> {
  const [{ device }] = variables as [RemoteVariable];
  const lock = `lock${++lockCount}`;
  const guests = variables.map(({ attachment }) => attachment);
  const release = (): void => device.task.session?.release(lock, true);
  const fields = (names: string[]) => ({ name: lock, variables: names });
  await forward(context, device, { type: 'variable.lock', guests, fields, takeBack: release });
  return {
    release,
    assign(given) {
      const values = variables.map((variable) => operandOn(context, variable.device, given.get(variable)!));
      const fields = (names: string[]) => ({ lock, variables: names, values });
      return async () => {
        await forward(context, device, { type: 'variable.commit', guests, fields });
        for (const { identity } of variables) identity.assigned();
      };
    },
  };
}

/** Every value is on its way home before any variable changes, since getting there can fail. */
async function assignAll(
  context: Context,
  locks: readonly Lock[],
  values: ReadonlyMap<Variable, Handle>,
): Promise<void> {
  const emitter = new EagerEmitter(context, { tapes: [] });
  const own = [...values].flatMap(([variable, handle]) =>
    variable instanceof PrivateVariable ? { variable, handle: emitter.beside(handle, variable.summary) } : [],
  );
  for (const commit of locks.map(({ assign }) => assign(values))) await commit();
  for (const { variable, handle } of own) variable.assign(context.task, handle);
}
