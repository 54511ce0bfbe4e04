/** Remembers the steps that a rule emitted, so that a backward pass which comes round again only queues them. */
import { LRUCache } from 'lru-cache';
import type { Dtype } from '../../protocol/dtypes.js';
import { byteLengthOf, type HostTensor, type Shape } from '../../protocol/tensor.js';
import type { Computation, Device } from '../devices/device.js';
import type { EagerEmitter } from '../emitter.js';
import type { Eventually } from '../eventually.js';
import { Handle } from '../handle.js';
import { numberOf } from '../maps.js';
import { OpObserver } from '../op-observer.js';
import type { Signature } from '../ops/signatures.js';
import { isSizingPosition } from '../ops/traits.js';
import { Step } from '../task.js';

type Optional<Item> = readonly (Item | null | undefined)[];

/** Tensors go by slots: first those that the rule was given, and then those that it made. */
interface Derivation {
  readonly steps: readonly (HostTensor | Run)[];
  readonly results: readonly (number | undefined)[];
  /** The values that the rule, or the shapes of its ops, depended on. */
  readonly assumed: ReadonlyMap<number, string>;
}

interface Run {
  readonly work: Computation;
  readonly signature: Signature;
  readonly inputs: readonly (number | null)[];
  readonly outputs: readonly { readonly dtype: Dtype; readonly shape: Shape }[];
}

const cacheBytes = 16 * 2 ** 20;
const stepBytes = 512;
/** A key's cost is the square of this, and a use with so many tensors has no form that comes round again. */
const mostGiven = 32;

const derivations = new LRUCache<string, Derivation>({
  maxSize: cacheBytes,
  maxEntrySize: cacheBytes / 16,
  sizeCalculation: ({ steps }, key) =>
    steps.reduce(
      (total, step) => total + stepBytes + ('data' in step ? byteLengthOf(step) : 0),
      stepBytes + key.length,
    ),
});

/**
 * Gives what `formula` gives. Besides the shapes of `given`, and the values that it asks for, it may depend only on
 * `variant` and on what the object `form` stands for, which must include the dtypes.
 */
export function derive(
  emitter: EagerEmitter,
  form: object,
  variant: string,
  given: Optional<Handle>,
  formula: () => (Handle | undefined)[],
): Eventually<(Handle | undefined)[]> {
  const key = keyOf(emitter, form, variant, given);
  if (key === undefined) return emitter.evaluateNow(formula);
  const known = derivations.get(key);
  if (known && holds(known, given)) return replay(known, emitter, given);

  const { task } = emitter.context;
  const start = task.steps.length;
  const read = new Set<Handle>();
  emitter.onValuesRead = (handle) => read.add(handle);
  const outcome = emitter.evaluateNow(formula);
  emitter.onValuesRead = undefined;
  // One that had to wait may have learnt of sizes that depend on the data.
  if (outcome instanceof Promise) return outcome;
  const derivation = capture(task.steps.slice(start), emitter.target as Device, given, outcome, read);
  if (derivation) derivations.set(key, derivation);
  return outcome;
}

/** There is none when ops do more than run where their inputs are: when they are traced, recorded or placed. */
function keyOf({ isTracing, tapes, target }: EagerEmitter, form: object, variant: string, given: Optional<Handle>) {
  if (isTracing || target?.type !== 'CPU' || given.length > mostGiven) return undefined;
  for (const tape of tapes) if (tape.recording) return undefined;
  let key = `${numberOf(form)} ${variant}`;
  for (const handle of given) {
    if (handle && (handle.place !== target || !handle.shape)) return undefined;
    key += handle ? ` ${given.indexOf(handle)}:${handle.shape!.join()}` : ' ';
  }
  return key;
}

function valuesOf({ constant }: Handle): string | undefined {
  return constant && [...constant.data].map((value) => (Object.is(value, -0) ? '-0' : value)).join();
}

function holds({ assumed }: Derivation, given: Optional<Handle>): boolean {
  for (const [slot, values] of assumed) if (valuesOf(given[slot]!) !== values) return false;
  return true;
}

function replay(
  { steps, results }: Derivation,
  emitter: EagerEmitter,
  given: Optional<Handle>,
): (Handle | undefined)[] {
  const { context, subject } = emitter;
  const device = emitter.target as Device;
  const handles = [...given] as Handle[];
  for (const step of steps) {
    if ('data' in step) {
      handles.push(context.upload(step, device));
      continue;
    }
    const { work, signature } = step;
    const inputs = step.inputs.map((slot) => (slot === null ? null : handles[slot]!));
    const outputs = step.outputs.map(({ dtype, shape }) => context.hold(new Handle(dtype, device, shape)));
    const fed = inputs.filter((input) => input !== null);
    if (signature.name !== 'Identity') context.session.placement.placed(signature.name, device);
    new Step(context.task, device, work, fed, outputs, new OpObserver(signature, inputs, [], subject, undefined));
    handles.push(...outputs);
  }
  return results.map((slot) => (slot === undefined ? undefined : handles[slot]));
}

/** Gives up on anything but constants and ops whose shapes are known. */
function capture(
  emitted: readonly Step[],
  device: Device,
  given: Optional<Handle>,
  results: readonly (Handle | undefined)[],
  read: Set<Handle>,
): Derivation | undefined {
  const slots = new Map(given.map((handle) => [handle, given.indexOf(handle)]));
  const steps: (HostTensor | Run)[] = [];
  let slotCount = given.length;
  for (const { work, inputs, outputs, observer, device: used } of emitted) {
    if (used !== device || !inputs.every((input) => slots.has(input))) return undefined;
    if (work.kind === 'put') steps.push(work.value);
    else if (work.kind !== 'run' || work.graph.nodes[0]!.key || !(observer instanceof OpObserver)) return undefined;
    else if (outputs.some(({ shape }) => !shape)) return undefined;
    else {
      const { signature } = observer;
      for (const [position, input] of observer.inputs.entries()) {
        if (input && isSizingPosition(signature, position)) read.add(input);
      }
      const taken = observer.inputs.map((input) => input && slots.get(input)!);
      steps.push({
        work,
        signature,
        inputs: taken,
        outputs: outputs.map(({ dtype, shape }) => ({ dtype, shape: shape! })),
      });
    }
    for (const output of outputs) slots.set(output, slotCount++);
  }

  if ([...read].some((handle) => !handle.constant) || results.some((result) => result && !slots.has(result)))
    return undefined;
  const assumed = [...read].filter((handle) => given.includes(handle));
  return {
    steps,
    results: results.map((result) => result && slots.get(result)),
    assumed: new Map(assumed.map((handle) => [slots.get(handle)!, valuesOf(handle)!])),
  };
}
