/** How an operator is differentiated. Rules are made of ordinary ops, so they can be differentiated in turn. */
import type { Term } from '../ops/term.js';

/** A use of an operator that a tape recorded. */
export interface Use<Attributes> {
  /** Index past the required inputs with `optional`, which has undefined for one that was not given. */
  readonly inputs: readonly [Term, Term, Term, ...Term[]];
  readonly optional: readonly (Term | undefined)[];
  /** With their defaults filled in. */
  readonly attributes: Attributes;
  /** The first opset in which the operator has the form that was used. */
  readonly opset: number;
}

export interface Backward<Attributes> extends Use<Attributes> {
  /** undefined for an output that was skipped. */
  readonly outputs: readonly (Term | undefined)[];
  /** The first output, and its cotangent, which is zeros when only other outputs have one. */
  readonly y: Term;
  readonly g: Term;
  /** undefined for an output that leads to no target. */
  readonly cotangents: readonly (Term | undefined)[];
}

/**
 * For each input, a function that gives its gradient, in its shape and dtype. It is called only if that input leads
 * to a source. Where it is missing, the gradient is UNIMPLEMENTED.
 */
export type Gradients = readonly ((() => Term) | undefined)[];

/**
 * The float values that the tape must keep for a rule: `others` is each input whose fellow input wants a gradient, as in
 * a product. Every dtype and shape is kept anyway, and so is every input and output that is not a float.
 */
export type Keeps = 'nothing' | 'inputs' | 'others' | 'outputs' | 'everything';

export type Rule =
  | { readonly kind: 'backward'; readonly keeps: Keeps; backward(step: Backward<never>): Gradients }
  | { readonly kind: 'body'; readonly keeps: 'inputs'; body(use: Use<never>): readonly (Term | undefined)[] }
  | { readonly kind: 'flat'; readonly keeps: 'nothing' };

export type Rules = Readonly<Record<string, Rule>>;

export function rule<Attributes = object>(keeps: Keeps, backward: (step: Backward<Attributes>) => Gradients): Rule {
  return { kind: 'backward', keeps, backward };
}

/** An operator that is spelt with others, and takes its gradient from them. `body` returns its outputs. */
export function composite<Attributes = object>(body: (use: Use<Attributes>) => readonly (Term | undefined)[]): Rule {
  return { kind: 'body', keeps: 'inputs', body };
}

/** The outputs do not change with a small change of the inputs, so the gradient is zero. */
export const flat: Rule = { kind: 'flat', keeps: 'nothing' };

/** The gradient of an input on which the output does not depend smoothly, or at all. */
export const zeros = (input: Term) => (): Term => input.filled(0);

/** For a value that several of a rule's gradients share, and that none of them may need. */
export function once<Value>(compute: () => Value): () => Value {
  let value: Value | undefined;
  return () => (value ??= compute());
}
