/** The variables in which an optimiser keeps its state. */
import { storage, type FixedDtype } from '../../protocol/dtypes.js';
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import { maximumNameLength } from '../../protocol/limits.js';
import { slotsOf } from '../../protocol/optimizer-slots.js';
import { elementCount, formatShape, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { operandOn } from '../cluster/forward.js';
import { EagerEmitter, handleOf } from '../emitter.js';
import { StandIn } from '../functions/stand-in.js';
import type { Handle } from '../handle.js';
import { attachThere, RemoteVariable } from '../variables/remote-variable.js';
import { withLocks } from '../variables/update.js';
import {
  fits,
  PrivateVariable,
  RestoredVariable,
  SharedVariable,
  Variable,
  type DeclaredShape,
} from '../variables/variable.js';
import type { Context } from './context.js';

interface Slot {
  readonly name: string;
  readonly dtype: FixedDtype;
  /** A count of steps is a scalar. All other state has its weight's shape. */
  readonly isScalar: boolean;
  readonly declared: DeclaredShape | undefined;
}

/** Finds a slot's variable or makes it. A shared weight's goes by its shared name, so that every session finds the same. */
export async function stateOf(
  own: string,
  given: Variable,
  slot: string,
  prefix: string | null | undefined,
  caller: Context,
): Promise<Variable> {
  // State outlasts a trace, and so is made outside it.
  const context = caller.in(undefined);
  const variable = given instanceof StandIn ? given.real : given;
  if (prefix == null)
    throw invalid('This optimiser keeps state, so it needs "state": a prefix for the names of its variables.');
  const { names, task } = context;
  const shared = sharedNameOf(variable);
  const name = `${prefix}${shared ?? own}.${slot}`;
  if (name.length > maximumNameLength)
    throw invalid(`The name ${quote(name)} is longer than ${maximumNameLength} characters.`);
  const isScalar = slot === 'step';
  const dtype = isScalar ? 'int64' : variable.dtype === 'float64' ? 'float64' : 'float32';

  let state = names.find(name) && names.get(name, Variable);
  const mustMove = state instanceof RestoredVariable && state.dtype === dtype && isAstray(state, variable);
  if (!state || mustMove || isStale(state, variable)) {
    const wanted = { name, dtype, isScalar, declared: isScalar ? [] : variable.declared } as const;
    state = await (mustMove
      ? moveState(context.hold(state!.read(task)), variable, wanted, context)
      : createState(variable, wanted, context));
    // If the step fails, its state must go too, on an asynchronous executor as well.
    names.bind({ record: (change) => task.recordEffect(change) }, name, state, true);
  }
  const mustBePrivate = shared === undefined;
  const isPrivate = state instanceof PrivateVariable;
  if (state.dtype !== dtype || isPrivate !== mustBePrivate) {
    const expected = `${mustBePrivate ? 'private' : 'shared'} and ${dtype}`;
    throw new EagerError('FAILED_PRECONDITION', `The state ${quote(name)} must be ${expected}. Use another prefix.`);
  }
  if (variable instanceof SharedVariable && state instanceof SharedVariable) variable.value.dependents.add(state.value);
  return caller.trace?.standIn(state, name) ?? state;
}

/**
 * Attaches the names that are an optimiser's whole state for one of these shared variables, so that restoring them assigns what
 * every session uses, in one update with the weights.
 */
export async function attachSharedState(wanted: readonly string[], context: Context): Promise<void> {
  const weights = new Map<string, Variable>();
  for (const name of wanted) {
    const variable = context.names.find(name);
    const shared = variable instanceof Variable ? sharedNameOf(variable) : undefined;
    if (shared !== undefined) weights.set(shared, variable as Variable);
  }
  const unbound = new Set(weights.size > 0 ? wanted.filter((name) => !context.names.find(name)) : []);
  for (const name of unbound) {
    const stem = name.slice(0, name.lastIndexOf('.'));
    const slots = Object.values(slotsOf).find((each) => each.every((slot) => unbound.has(`${stem}.${slot}`)));
    // The longest shared name that the stem ends in. What comes before it is the optimiser's prefix.
    const start = Array.from({ length: stem.length }, (_, at) => at).find((at) => weights.has(stem.slice(at)));
    if (!slots || start === undefined) continue;
    for (const slot of slots) {
      await stateOf(name, weights.get(stem.slice(start))!, slot, stem.slice(0, start), context);
      unbound.delete(`${stem}.${slot}`);
    }
  }
}

function sharedNameOf(variable: Variable): string | undefined {
  if (variable instanceof RemoteVariable) return variable.shared;
  return variable instanceof SharedVariable ? variable.value.name : undefined;
}

/** Whether it may be the state of an earlier variable of the same shared name, which was deleted or lost. */
function isStale(state: Variable, variable: Variable): boolean {
  if (variable instanceof PrivateVariable) return false;
  if (state instanceof RemoteVariable) return state.owner !== variable;
  return state instanceof SharedVariable && state.identity.deleted;
}

/** Whether restored state is not where its weight is, because that is shared or on another device. */
function isAstray(state: Variable, variable: Variable): boolean {
  return !(variable instanceof PrivateVariable) || state.summary.place !== variable.summary.place;
}

/** Shared state that exists is replaced, as its weight was by the same restore. */
async function moveState(value: Handle, variable: Variable, slot: Slot, context: Context): Promise<Variable> {
  const state = await createState(variable, slot, context);
  const moved = new EagerEmitter(context, { tapes: [] }).beside(value, variable.summary);
  try {
    if (state.declared && !fits(value.shape!, state.declared)) {
      throw invalid(
        `The state ${quote(slot.name)} has the shape ${formatShape(value.shape!)}, which is not its weight's.`,
      );
    }
    await withLocks(context, [state], (assignAll) => assignAll(new Map([[state, moved]])));
    return state;
  } catch (error) {
    state.release();
    throw error;
  }
}

export async function currentShape(variable: Variable, context: Context): Promise<Shape> {
  if (variable.summary.shape) return variable.summary.shape;
  const value = context.hold(variable.read(context.task));
  await context.untilReady(value);
  return value.shape!;
}

async function createState(
  variable: Variable,
  { name, dtype, isScalar, declared }: Slot,
  context: Context,
): Promise<Variable> {
  if (variable instanceof SharedVariable) {
    const registry = context.session.tenant.variables;
    if (!registry.find(name)) await context.catchUp();
    const shape = isScalar ? [] : variable.value.layout.shape;
    const zeros = (): HostTensor => ({ dtype, shape, data: new storage[dtype](elementCount(shape)) });
    return new SharedVariable(registry.find(name) ?? registry.create(name, declared!, zeros()), variable.device);
  }

  const target = context.targetOf(variable.summary);
  const emitter = new EagerEmitter(context, { target, tapes: [], subject: 'optimizer.step' });
  const weight = emitter.term(context.hold(variable.read(context.task)));
  const zeros = await emitter.evaluate(() => weight.constant(0, dtype).expand(isScalar ? [] : weight.fixedShape));
  if (!(variable instanceof RemoteVariable))
    return new PrivateVariable(emitter.beside(handleOf(zeros), variable.summary), declared);
  const { device } = variable;
  const value = operandOn(context, device, handleOf(zeros));
  return (await attachThere(context, device, { shared: name, value, shape: declared }, variable))[0];
}
