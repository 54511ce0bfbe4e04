/** Everything is read before anything is assigned or named, so a restore takes effect whole or not at all. */
import type { Command, Result } from '../../protocol/commands.js';
import { invalid, quote, unknownName } from '../../protocol/errors.js';
import { maximumNameLength } from '../../protocol/limits.js';
import { formatDimensions } from '../../protocol/ports.js';
import { formatShape } from '../../protocol/tensor.js';
import type { Checkpoint, StoredTensor } from '../../storage/checkpoints/checkpoint.js';
import type { Context } from '../commands/context.js';
import { attachSharedState } from '../commands/optimizer-state.js';
import { Handle } from '../handle.js';
import { isListName } from '../names.js';
import { withLocks } from '../variables/update.js';
import { fits, RestoredVariable, Variable } from '../variables/variable.js';
import { dtypeOf, Loader } from './loader.js';
import { storedIn, withCheckpoint } from './reading.js';

interface Wanted {
  /** In the session. */
  readonly name: string;
  readonly stored: StoredTensor;
}

interface Restoration extends Wanted {
  /** What is to be assigned. With none, the name is bound. */
  readonly variable: Variable | undefined;
}

export function restore(
  { uri, tensors, prefix, device, replace }: Command<'checkpoint.restore'>,
  context: Context,
): Promise<Result<'checkpoint.restore'>> {
  const { names, session, task } = context;
  const target = context.target(device) ?? session.placement.default;
  return withCheckpoint(context, uri, async (checkpoint) => {
    const wanted = tensors ? named(checkpoint, tensors) : everything(checkpoint, prefix!);
    const missing = tensors ? [] : leftOut(prefix!, wanted, context);
    if (!tensors)
      await attachSharedState(
        wanted.map(({ name }) => name),
        context,
      );
    const plan = inStoredOrder(checkpoint, wanted).map((each) => restorationOf(each, context));
    const newNames = plan.flatMap(({ name, variable }) => (variable ? [] : name));
    names.checkAllFree(newNames, replace);

    const loader = new Loader(
      context,
      plan.map(({ stored }) => stored),
    );
    const assigned = new Map<Variable, Handle>();
    const added = new Map<string, Handle>();
    for (const { name, stored, variable } of plan) {
      if (variable) assigned.set(variable, await loader.toDevice(stored, context.targetOf(variable.summary) ?? target));
      else added.set(name, await loader.toDevice(stored, target));
    }
    await loader.finish();

    // Another executor may have taken a name meanwhile, and a shared variable's assignment cannot be taken back.
    names.checkAllFree(newNames, replace);
    await withLocks(context, [...assigned.keys()], (assignAll) => assignAll(assigned));
    for (const [name, value] of added) {
      const isTensor = tensors != null || names.find(name) instanceof Handle;
      names.bind(task, name, isTensor ? value.claim() : new RestoredVariable(value), replace);
    }
    return missing.length > 0 ? { missing } : {};
  });
}

function named(checkpoint: Checkpoint, tensors: Record<string, string>): Wanted[] {
  return Object.entries(tensors).map(([name, storedName]) => ({ name, stored: storedIn(checkpoint, storedName) }));
}

function everything({ tensors }: Checkpoint, prefix: string): Wanted[] {
  const wanted = [...tensors.values()].filter(({ isBookkeeping }) => !isBookkeeping);
  return wanted.map((stored) => {
    const name = prefix + stored.name;
    if (name && name.length <= maximumNameLength && isListName(name) === isListName(prefix)) return { name, stored };
    throw invalid(`${quote(name)} cannot be a name in a session. Give it another with "tensors".`);
  });
}

/** The variables with the prefix that are not restored. If that is all of them, the prefix is surely a mistake. */
function leftOut(prefix: string, restored: readonly Wanted[], { names }: Context): string[] {
  const variables = names
    .startingWith(prefix)
    .flatMap(([name, resource]) => (resource instanceof Variable ? name : []));
  const covered = new Set(restored.map(({ name }) => name));
  const missing = variables.filter((name) => !covered.has(name));
  if (missing.length === 0 || missing.length < variables.length || prefix === '') return missing;
  const example = restored[0] ? `, and its first tensor would be ${quote(restored[0].name)}` : '';
  const message = `It has none of the variables with this prefix, such as ${quote(missing[0])}${example}. The prefix goes before each stored name.`;
  throw unknownName(missing[0]!.slice(prefix.length), message);
}

function restorationOf({ name, stored }: Wanted, context: Context): Restoration {
  const dtype = dtypeOf(stored);
  const variable = context.names.find(name);
  if (!(variable instanceof Variable)) return { name, stored, variable: undefined };
  const { declared } = variable;
  if (variable.dtype === dtype && (!declared || fits(stored.shape, declared)))
    return { name, stored, variable: context.hold(variable) };
  const own = `${variable.dtype} ${formatDimensions(declared ?? [])}`;
  throw invalid(
    `The variable ${quote(name)} is ${own}, but the stored ${quote(stored.name)} is ${dtype} ${formatShape(stored.shape)}.`,
  );
}

/** Reading a file from its start to its end suits disks and caches alike. */
function inStoredOrder({ tensors }: Checkpoint, wanted: Wanted[]): Wanted[] {
  const places = new Map([...tensors.values()].map((stored, place) => [stored, place]));
  return wanted.sort((first, second) => places.get(first.stored)! - places.get(second.stored)!);
}
