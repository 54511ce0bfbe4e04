/** The backward pass: walks a tape from its targets to its sources, and emits each entry's rule. */
import { EagerError, within } from '../../protocol/errors.js';
import { handleOf, Shadow, type EagerEmitter } from '../emitter.js';
import { then, type Eventually } from '../eventually.js';
import type { Handle } from '../handle.js';
import { label } from '../ops/operands.js';
import { withDefaults } from '../ops/signatures.js';
import type { Term } from '../ops/term.js';
import { derive } from './derivations.js';
import type { Rule, Use } from './rule.js';
import { rules } from './rules/index.js';
import { Tape, type CallUse, type Entry, type Followed, type OpUse } from './tape.js';

export interface Seed {
  readonly target: Followed;
  readonly cotangent: Term;
}

/** The entries that lie between some sources and some targets. */
export class BackwardPass {
  /** Last first. */
  readonly #entries: Entry[] = [];
  /** What a source flows into. */
  readonly #downstream: Set<Followed>;
  /** What flows into a target. */
  readonly #upstream: Set<Followed>;

  /** Throws if an operator on the way has no rule, before anything is emitted. */
  constructor(tape: Tape, sources: readonly Followed[], targets: readonly Followed[]) {
    const downstream = new Set(sources);
    const upstream = new Set(targets);
    this.#downstream = downstream;
    this.#upstream = upstream;
    const reached: Entry[] = [];
    for (const entry of tape.entries) {
      if (!entry.from.some((input) => input && downstream.has(input))) continue;
      reached.push(entry);
      for (const output of entry.to) if (output) downstream.add(output);
    }
    for (const entry of reached.reverse()) {
      if (!entry.to.some((output) => output && upstream.has(output))) continue;
      if ('signature' in entry && !rules[entry.signature.name])
        throw missing(`${entry.signature.name} has no gradient.`);
      this.#entries.push(entry);
      const behind = 'callee' in entry && entry.callee.inputsBehind(entry.to.map((output) => upstream.has(output!)));
      for (const [position, input] of entry.from.entries())
        if (input && (!behind || behind[position])) upstream.add(input);
    }
  }

  /** One that is connected only through flat operators gets no cotangent, and its gradient is zero. */
  connects(followed: Followed): boolean {
    return this.#upstream.has(followed) && this.#downstream.has(followed);
  }

  async run(emitter: EagerEmitter, seeds: readonly Seed[]): Promise<Map<Followed, Term>> {
    const cotangents = new Map<Followed, Term>();
    const accumulate = async (contributions: readonly Seed[]): Promise<void> => {
      // A formula runs again after it has had to wait, so it must leave `cotangents` as it found them.
      const sums = await emitter.evaluate(() => {
        const sums = new Map<Followed, Term>();
        for (const { target, cotangent } of contributions) {
          const handle = handleOf(cotangent);
          handle.shape ??= target.handle.shape;
          handle.symbolic = target.handle.symbolic ?? handle.symbolic;
          sums.set(target, (sums.get(target) ?? cotangents.get(target))?.add(cotangent) ?? cotangent);
        }
        return sums;
      });
      for (const [target, sum] of sums) cotangents.set(target, sum);
    };

    const { target } = emitter;
    await accumulate(seeds);
    for (const entry of this.#entries) {
      const given = entry.to.map((output) => output && cotangents.get(output));
      if (!given.some(Boolean)) continue;
      const wanted = entry.from.map((input) => (input && this.#downstream.has(input) ? input : undefined));
      emitter.target = entry.target;
      // A rule takes its op for valid, and may run before the engine has said that it is not.
      const blameForward = async (error: unknown): Promise<never> => {
        if (error instanceof EagerError) throw error;
        for (const output of entry.to) if (output) await emitter.context.untilReady(output.handle);
        throw error;
      };
      if ('callee' in entry) {
        await accumulate(await throughCall(emitter, entry, wanted, given).catch(blameForward));
        continue;
      }
      const { subject } = emitter;
      emitter.subject = `${subject}: the gradient of ${entry.signature.name}`;
      try {
        await accumulate(await differentiate(emitter, entry, wanted, given));
      } catch (error) {
        await blameForward(within(`the gradient of ${entry.signature.name}`, error));
      }
      emitter.subject = subject;
    }
    emitter.target = target;
    return cotangents;
  }
}

export function missing(problem: string): EagerError {
  return new EagerError('UNIMPLEMENTED', `${problem} Cut it off with StopGradient.`, { reason: 'GRADIENT_MISSING' });
}

type Optional<Item> = readonly (Item | undefined)[];

async function throughCall(
  emitter: EagerEmitter,
  { callee, inputs }: CallUse,
  wanted: Optional<Followed>,
  cotangents: Optional<Term>,
): Promise<Seed[]> {
  const given = cotangents.map((cotangent) => cotangent && handleOf(cotangent));
  return seedsOf(emitter, wanted, await callee.backward(emitter, inputs, wanted.map(Boolean), given));
}

function differentiate(
  emitter: EagerEmitter,
  entry: Entry & OpUse,
  wanted: Optional<Followed>,
  cotangents: Optional<Term>,
): Eventually<Seed[]> {
  const { signature, kept } = entry;
  const rule = rules[signature.name]!;
  if (rule.kind === 'flat') return [];

  const termOf = (handle: Handle | null) =>
    handle ? emitter.term(kept.has(handle) ? handle : new Shadow(handle)) : undefined;
  const describeUse = (): Use<never> => {
    const [inputs, attributes] = [entry.inputs.map(termOf), withDefaults(signature, entry.attributes)];
    return { inputs, optional: inputs, attributes, opset: signature.since } as unknown as Use<never>;
  };
  if (rule.kind === 'body') return throughBody(emitter, rule, describeUse(), wanted, cotangents);

  const formula = (): (Handle | undefined)[] => {
    const outputs = entry.outputs.map(termOf);
    const [y, g] = [outputs[0]!, cotangents[0] ?? outputs[0]!.filled(0)];
    const gradients = rule.backward({ ...describeUse(), outputs, cotangents, y, g });
    return wanted.map((target, position) => {
      if (target && !gradients[position]) throw missing(`There is none for its ${label(signature, position)}.`);
      return target && handleOf(gradients[position]!());
    });
  };
  const given = [...entry.inputs, ...entry.outputs, ...cotangents.map((cotangent) => cotangent && handleOf(cotangent))];
  const variant = wanted.map((target) => (target ? 1 : 0)).join('');
  // Uses share their attributes exactly when they share a resolution, and so their operator and dtypes.
  const gradients = derive(emitter, entry.attributes, variant, given, formula);
  return then(gradients, (handles) => seedsOf(emitter, wanted, handles));
}

function seedsOf(emitter: EagerEmitter, wanted: Optional<Followed>, gradients: Optional<Handle>): Seed[] {
  const seeds: Seed[] = [];
  for (const [position, gradient] of gradients.entries()) {
    if (gradient) seeds.push({ target: wanted[position]!, cotangent: emitter.term(gradient) });
  }
  return seeds;
}

/** Runs the body on a tape of its own, and differentiates that. */
async function throughBody(
  emitter: EagerEmitter,
  rule: Rule & { kind: 'body' },
  use: Use<never>,
  wanted: Optional<Followed>,
  cotangents: Optional<Term>,
): Promise<Seed[]> {
  const outer = emitter.tapes;
  const tape = new Tape(false);
  // An input that is given twice gets its whole gradient once.
  const targets = [...new Set(wanted)].filter((target) => target !== undefined);
  try {
    for (const { handle } of targets) tape.watch(handle);
    const sources = targets.map(({ handle }) => tape.find(handle)!);
    emitter.tapes = [...outer, tape];
    const outputs = await emitter.evaluate(() => rule.body(use));
    emitter.tapes = outer;

    const seeds = cotangents.flatMap((cotangent, position) => {
      if (cotangent && !outputs[position]) throw missing(`There is none through its output ${position}.`);
      const target = cotangent && tape.find(handleOf(outputs[position]!));
      return target ? { target, cotangent } : [];
    });
    const ends = seeds.map(({ target }) => target);
    const gradients = await new BackwardPass(tape, sources, ends).run(emitter, seeds);
    return targets.flatMap((target, position) => {
      const cotangent = gradients.get(sources[position]!);
      return cotangent ? { target, cotangent } : [];
    });
  } finally {
    emitter.tapes = outer;
    tape.release();
  }
}
