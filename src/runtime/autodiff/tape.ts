import { isFloat } from '../../protocol/dtypes.js';
import type { EagerEmitter } from '../emitter.js';
import type { Handle, Watcher } from '../handle.js';
import { getOrInsert } from '../maps.js';
import type { Attributes } from '../ops/graph.js';
import type { Signature } from '../ops/signatures.js';
import type { Target } from '../placement/placement.js';
import type { Keeps } from './rule.js';
import { rules } from './rules/index.js';

interface Placed {
  /** Where it ran, and so where its gradient does. */
  readonly target: Target | undefined;
}

export interface OpUse extends Placed {
  readonly signature: Signature;
  readonly attributes: Attributes;
  readonly inputs: readonly (Handle | null)[];
  readonly outputs: readonly (Handle | null)[];
}

/** A graph that a tape records as a whole. */
export interface Differentiable {
  /** Which inputs the chosen outputs are computed from. */
  inputsBehind(outputs: readonly boolean[]): readonly boolean[];
  /** Gives a gradient for each wanted input that has one. */
  backward(
    emitter: EagerEmitter,
    inputs: readonly Handle[],
    wanted: readonly boolean[],
    cotangents: readonly (Handle | undefined)[],
  ): Promise<(Handle | undefined)[]>;
}

export interface CallUse extends Placed {
  readonly callee: Differentiable;
  readonly inputs: readonly Handle[];
  readonly outputs: readonly (Handle | null)[];
}

/** A float tensor that a tape follows: a watched one, or one that a recorded op made. */
export interface Followed {
  readonly handle: Handle;
  readonly producer: Entry | undefined;
  /** The variable that it is a value of. */
  readonly variable: object | undefined;
  consumers: number;
}

export type Entry = (OpUse | CallUse) & Links;

interface Links {
  /** What the tape followed of the inputs when the op ran, since watching is not retroactive. */
  readonly from: readonly (Followed | undefined)[];
  readonly to: (Followed | undefined)[];
  /** The tensors whose bytes the rule needs. */
  readonly kept: ReadonlySet<Handle>;
}

/** A record of ops, which keeps only what a gradient could still need. */
export class Tape implements Watcher {
  static readonly noun = 'a tape';
  static readonly hint = ' A tape that is not persistent is used up by its first gradient.';
  recording = true;
  /** In the order in which they ran. */
  readonly entries = new Set<Entry>();
  readonly #followed = new Map<Handle, Followed>();
  readonly #retained: Handle[] = [];
  #leaving: Handle[] = [];

  /** The tape is among `open` until it is released. */
  constructor(
    readonly persistent: boolean,
    private readonly open?: Set<Tape>,
  ) {
    open?.add(this);
  }

  find(handle: Handle): Followed | undefined {
    return this.#followed.get(handle);
  }

  /** Every value that each variable had when it was read. */
  variableReads(): Map<object, Followed[]> {
    const reads = new Map<object, Followed[]>();
    for (const followed of this.#followed.values()) {
      const { variable } = followed;
      if (variable) getOrInsert(reads, variable, () => []).push(followed);
    }
    return reads;
  }

  /** Returns whether it is new to the tape. */
  watch(handle: Handle, variable?: object): boolean {
    if (!isFloat(handle.dtype) || this.#followed.has(handle)) return false;
    this.#follow({ handle, producer: undefined, variable, consumers: 0 });
    return true;
  }

  /** Goes on following a variable's value when no name stands for it, since an inner tape's rules may yet use it. */
  retain(handle: Handle): void {
    this.#retained.push(handle.claim());
  }

  unwatch(handle: Handle): void {
    this.#followed.delete(handle);
    handle.watchers?.delete(this);
  }

  follows(operands: readonly unknown[]): boolean {
    return this.recording && operands.some((operand) => this.#followed.has(operand as Handle));
  }

  record(use: OpUse | CallUse): void {
    if (!use.outputs.some((output) => output && isFloat(output.dtype))) return;
    const from = use.inputs.map((input) => (input ? this.#followed.get(input) : undefined));
    const keeps = 'callee' in use ? 'inputs' : rules[use.signature.name]?.keeps;
    const entry: Entry = Object.assign({ from, to: [], kept: keptBy(keeps, use, from) }, use);
    for (const followed of from) if (followed) followed.consumers++;
    for (const handle of entry.kept) handle.pin();
    for (const handle of use.outputs) {
      const isFollowed = handle && isFloat(handle.dtype);
      entry.to.push(
        isFollowed ? this.#follow({ handle, producer: entry, variable: undefined, consumers: 0 }) : undefined,
      );
    }
    this.entries.add(entry);
  }

  /** Drops the entries that can no longer lead to a target, and with them the ones that only they needed. */
  unclaimed(handle: Handle): void {
    const isSpent = (followed: Followed | undefined) => !followed || followed.consumers + followed.handle.claims === 0;
    const candidates = [this.#followed.get(handle)];
    while (candidates.length > 0) {
      const followed = candidates.pop();
      if (!followed || !isSpent(followed)) continue;
      const entry = followed.producer;
      if (!entry) this.unwatch(followed.handle);
      // An entry's outputs go together, because an inner tape's rule may yet use any of them.
      if (!entry?.to.every(isSpent) || !this.entries.delete(entry)) continue;
      for (const output of entry.to) if (output) this.unwatch(output.handle);
      for (const input of entry.from) if (input) input.consumers--;
      for (const kept of entry.kept) kept.unpin();
      candidates.push(...entry.from);
    }
  }

  markLeaving(isLeaving: boolean): void {
    if (isLeaving) for (const { kept } of this.entries) this.#leaving.push(...kept);
    for (const handle of this.#leaving) handle.markLeaving(isLeaving);
    if (!isLeaving) this.#leaving = [];
  }

  release(): void {
    this.recording = false;
    this.open?.delete(this);
    for (const handle of this.#followed.keys()) this.unwatch(handle);
    for (const { kept } of this.entries) for (const handle of kept) handle.unpin();
    this.entries.clear();
    for (const handle of this.#retained.splice(0)) handle.release();
  }

  #follow(followed: Followed): Followed {
    this.#followed.set(followed.handle, followed);
    (followed.handle.watchers ??= new Set()).add(this);
    return followed;
  }
}

function keptBy(keeps: Keeps | undefined, { inputs, outputs }: OpUse | CallUse, from: Entry['from']): Set<Handle> {
  const kept = new Set<Handle>();
  if (keeps === undefined) return kept;
  for (const [position, input] of inputs.entries()) {
    const needed = keeps === 'others' ? from.some((other, index) => other && index !== position) : keeps === 'inputs';
    if (input && (needed || keeps === 'everything' || !isFloat(input.dtype))) kept.add(input);
  }
  for (const output of outputs) {
    if (output && (keeps === 'outputs' || keeps === 'everything' || !isFloat(output.dtype))) kept.add(output);
  }
  return kept;
}
