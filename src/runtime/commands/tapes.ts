import type { Command, Result } from '../../protocol/commands.js';
import { invalid, quote, within } from '../../protocol/errors.js';
import type { Operand } from '../../protocol/schemas.js';
import { formatShape } from '../../protocol/tensor.js';
import { BackwardPass, type Seed } from '../autodiff/backward.js';
import { Tape, type Followed } from '../autodiff/tape.js';
import { EagerEmitter, handleOf } from '../emitter.js';
import { Handle } from '../handle.js';
import { mayMatch } from '../ops/sizes.js';
import type { Term } from '../ops/term.js';
import { Composite } from '../placement/composite.js';
import { unpackedOn } from '../placement/copies.js';
import { RemoteVariable } from '../variables/remote-variable.js';
import { Variable } from '../variables/variable.js';
import type { Context, Handlers, Report } from './context.js';
import { givenAs } from './given.js';
import { countOf, deliver } from './outputs.js';

export const tapeHandlers: Handlers<'tape.start' | 'tape.watch' | 'tape.stop' | 'tape.gradient'> = {
  'tape.start'({ name, watch: watched, persistent, replace }, context) {
    const tape = new Tape(persistent ?? false, context.tapes);
    context.names.bind(context.task, name, tape, replace);
    return watch(tape, watched ?? [], context);
  },

  'tape.watch': ({ tape, names }, context) => watch(context.names.get(tape, Tape), names, context),

  'tape.stop'({ tape }, context) {
    stop(context.names.get(tape, Tape), context);
    return () => ({});
  },

  async 'tape.gradient'(command, context) {
    try {
      return await gradient(command, context);
    } catch (error) {
      const { task, executor, halt } = context;
      const behindFailure = executor.async && (task.settled || halt !== undefined);
      if (behindFailure) return abandon(command, context, error);
      throw within('tape.gradient', error);
    }
  },
};

function watch(tape: Tape, names: readonly string[], context: Context): () => Result<'tape.watch'> {
  for (const name of names) {
    const resource = context.names.find(name);
    const follow = (handle: Handle, variable?: object): void => {
      if (resource instanceof Variable) tape.retain(handle);
      if (tape.watch(handle, variable)) context.task.record({ commit() {}, undo: () => tape.unwatch(handle) });
    };
    for (const handle of context.componentsOf(context.tensor(name))) follow(handle);
    if (resource instanceof RemoteVariable)
      for (const handle of earlierReads(resource, tape, context)) follow(handle, resource.identity);
  }
  return () => ({});
}

/** The reads of the present value that other tapes still hold, for their backward passes. */
function earlierReads({ identity }: RemoteVariable, watcher: Tape, { tapes }: Context): Handle[] {
  const reads = [...tapes].flatMap((tape) => (tape === watcher ? [] : (tape.variableReads().get(identity) ?? [])));
  return reads.map(({ handle }) => handle).filter((handle) => handle.referenced && identity.reads.has(handle));
}

function stop(tape: Tape, { task }: Context): void {
  if (!tape.recording) return;
  tape.recording = false;
  task.record({ commit() {}, undo: () => (tape.recording = true) });
}

async function gradient(command: Command<'tape.gradient'>, context: Context): Promise<Report<'tape.gradient'>> {
  context.compute();
  const { names, task } = context;
  const tape = names.get(command.tape, Tape);
  checkCounts(command);
  // A target that is a variable is read, and so watched, before the tape stops.
  const targets = command.targets.map((name) => context.tensor(name));
  const lost = context.halt ? undefined : targets.find(({ failure }) => failure)?.failure;
  if (lost) throw lost.within('A target had already failed');
  stop(tape, context);

  const reads = tape.variableReads();
  const sources = command.sources.map((name) => readsOf(name, tape, reads, command.requireWatched, context));
  const ends = targets.flatMap((target) => context.componentsOf(target)).map((handle) => tape.find(handle));
  const pass = new BackwardPass(tape, sources.flat(2), ends.filter(isPresent));

  const emitter = new EagerEmitter(context, { subject: 'tape.gradient' });
  const seeds: Seed[] = [];
  for (const [position, whole] of targets.entries()) {
    const [name, given] = [command.targets[position]!, command.outputGradients?.[position]];
    for (const [component, handle] of context.componentsOf(whole).entries()) {
      const target = tape.find(handle);
      if (given == null && !(target && pass.connects(target))) continue;
      emitter.target = context.targetOf(handle);
      const cotangent = await seedFor(emitter, name, whole, component, given);
      if (target) seeds.push({ target, cotangent });
    }
  }
  const cotangents = await pass.run(emitter, seeds);

  // A rule may pass one cotangent on to several inputs, or pass on the caller's own.
  const taken = new Set(seeds.map(({ cotangent }) => handleOf(cotangent)));
  const gradientOf = async (source: string, values: readonly Followed[], component: number): Promise<Handle> => {
    const parts = values.map((value) => cotangents.get(value)).filter(isPresent);
    const like = parts.length > 0 ? values[0]!.handle : context.componentsOf(context.tensor(source))[component]!;
    emitter.target = context.targetOf(like);
    const total = await emitter.evaluate(() =>
      parts.length > 0 ? sumOfReads(source, parts) : filledLike(emitter.term(like), 0),
    );
    const placed = emitter.beside(handleOf(total), like);
    if (taken.has(placed)) return emitter.fresh(placed);
    taken.add(placed);
    return placed;
  };

  const gradients: (Handle | null)[] = [];
  for (const [position, ofComponents] of sources.entries()) {
    const source = command.sources[position]!;
    if (
      command.unconnected !== 'zeros' &&
      !ofComponents.flat().some((value) => cotangents.has(value) || pass.connects(value))
    ) {
      gradients.push(null);
      continue;
    }
    const components: Handle[] = [];
    for (const [component, values] of ofComponents.entries())
      components.push(await gradientOf(source, values, component));
    const whole = compositeNamed(source, context);
    gradients.push(whole ? context.hold(whole.with(components)) : components[0]!);
  }

  if (!tape.persistent) names.unbind(task, command.tape);
  return deliver(command, gradients, context);
}

/** For each component of a source, the values of it that the tape has followed. */
function readsOf(
  name: string,
  tape: Tape,
  reads: ReadonlyMap<object, Followed[]>,
  mustBeWatched: boolean | null | undefined,
  context: Context,
): Followed[][] {
  const resource = context.names.find(name);
  if (resource instanceof Variable) {
    const { length } = compositeNamed(name, context)?.components ?? [resource];
    return Array.from({ length }, (_, component) => reads.get(resource.identityOf(component)) ?? []);
  }
  const found = context.componentsOf(context.tensor(name)).map((handle) => [tape.find(handle)].filter(isPresent));
  if (found.flat().length > 0 || !mustBeWatched) return found;
  throw invalid(`The tape never watched the source ${quote(name)}. Watch it before it is used. It must be a float.`);
}

/** A source's value, if that is made of components. Its gradient then is too. */
function compositeNamed(name: string, { names, trace }: Context): Composite | undefined {
  const resource = names.find(name);
  const value = resource instanceof Variable ? resource.summary : resource;
  return value instanceof Composite && !trace ? value : undefined;
}

function isPresent<Item extends Followed | Term>(item: Item | undefined): item is Item {
  return item !== undefined;
}

function checkCounts({ targets, sources, outputs, outputGradients }: Command<'tape.gradient'>): void {
  const count = countOf(outputs, sources.length);
  if (count !== sources.length) throw invalid(`There are ${sources.length} sources, but "outputs" has ${count}.`);
  if (outputGradients && outputGradients.length !== targets.length) {
    throw invalid(`There are ${targets.length} targets, but "outputGradients" has ${outputGradients.length}.`);
  }
}

/** Needs no shape, so it never waits. */
function filledLike(like: Term, value: number): Term {
  return handleOf(like).shape ? like.filled(value) : like.constant(value).op('Expand', [like.op('Shape')]);
}

function sumOfReads(source: string, parts: readonly Term[]): Term {
  return parts.reduce((total, part) => {
    if (mayMatch(total.shape, part.shape)) return total.add(part);
    const shapes = `${formatShape(total.shape)} and as ${formatShape(part.shape)}`;
    throw invalid(`The variable ${quote(source)} was read as ${shapes}, so its gradient has no one shape.`);
  });
}

/** An output gradient has a component for each of its target's, or else serves for all. A packed one goes by device. */
function seedFor(
  emitter: EagerEmitter,
  name: string,
  whole: Handle,
  component: number,
  given: Operand | null | undefined,
): Promise<Term> {
  const { context } = emitter;
  const components = context.componentsOf(whole);
  const target = emitter.term(components[component]!);
  if (given == null) return emitter.evaluate(() => filledLike(target, 1));

  const subject = `The output gradient for ${quote(name)}`;
  const value = emitter.resident(givenAs(context, given, whole.dtype, subject));
  const seeds = context.componentsOf(unpackedOn(value, emitter.target));
  if (seeds.length > 1 && seeds.length !== components.length) {
    throw invalid(`${subject} has ${seeds.length} components, but must have ${components.length}.`);
  }
  const seed = emitter.term(seeds[component] ?? seeds[0]!);
  return emitter.evaluate(() => {
    if (mayMatch(seed.shape, target.shape)) return seed;
    if (typeof given === 'number' && target.size === 1) return seed.reshape(target.shape);
    throw invalid(`${subject} has the shape ${formatShape(seed.shape)}, but must have ${formatShape(target.shape)}.`);
  });
}

/** Behind a failure on an asynchronous executor, the names end up as they would have if the gradient had not waited. */
function abandon(command: Command<'tape.gradient'>, context: Context, thrown: unknown): Report<'tape.gradient'> {
  const { names, task, session } = context;
  const error = task.error ?? session.toPublicError(thrown);
  if (!task.settled && error.code !== 'ABORTED') throw error.within('tape.gradient');
  const tape = names.find(command.tape);
  if (tape instanceof Tape && !tape.persistent) names.unbind(task, command.tape);
  for (const [position, name] of (Array.isArray(command.outputs) ? command.outputs : []).entries()) {
    const source = names.find(command.sources[position]!);
    if (name === null || (names.find(name) && !command.replace) || session.closed) continue;
    const handle = new Handle(
      source instanceof Handle || source instanceof Variable ? source.dtype : 'float32',
      context.device(undefined),
    );
    handle.fail(error);
    names.bind(task, name, handle.claim(), true);
  }
  return () => ({ outputs: [] });
}
