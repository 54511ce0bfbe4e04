/** The sizes in a formula. Eagerly they are numbers, and so is all that is worked out from them. */
import { EagerError, quote } from '../../protocol/errors.js';
import { isUnnamed } from '../functions/symbols.js';
import type { Term } from './term.js';

/** A size in a trace that only a call can tell. It may turn out to be any number, 0 and 1 included. */
export class SymbolicSize {
  #term: Term | undefined;

  /** `symbol` is the dimension that it is, if it is one. */
  constructor(
    private readonly compute: () => Term,
    readonly symbol?: string,
  ) {}

  /** An int64 scalar. Most sizes are only compared, so its ops are not emitted until it is asked for. */
  get term(): Term {
    return (this.#term ??= this.compute());
  }

  toString(): string {
    return isUnnamed(this.symbol ?? null) ? 'null' : this.symbol!;
  }
}

export type Size = number | SymbolicSize;
export type Sizes = readonly Size[];

export function isFixed(sizes: Sizes): sizes is readonly number[] {
  return sizes.every((size) => typeof size === 'number');
}

/** For a size that decides which ops a formula is made of. */
export function fixed(size: Size): number {
  if (typeof size === 'number') return size;
  const which = isUnnamed(size.symbol ?? null)
    ? 'a size that is computed in each call'
    : `the size ${quote(size.symbol)}`;
  throw new EagerError('UNIMPLEMENTED', `It needs a number for ${which}. Trace it with fixed sizes there.`);
}

/** Whether they are sure to be equal. Sizes that are not may still turn out to be. */
export function isSame(a: Size, b: Size): boolean {
  if (a === b || typeof a === 'number' || typeof b === 'number') return a === b;
  return a.symbol !== undefined && a.symbol === b.symbol;
}

/** Whether they could be equal. */
export function mayMatch(first: Sizes, second: Sizes): boolean {
  const agrees = (size: Size, axis: number) => size === second[axis] || !isFixed([size, second[axis]!]);
  return first.length === second.length && first.every(agrees);
}

/** Numbers give a number. */
type Arithmetic = <Given extends Size>(a: Given | number, b: Given | number) => Given | number;

/** `shortcut` gives the answer where it needs no op. */
function arithmetic(
  operator: string,
  onNumbers: (a: number, b: number) => number,
  shortcut?: (a: Size, b: Size) => Size | undefined,
): Arithmetic {
  const apply = (a: Size, b: Size): Size => {
    if (typeof a === 'number' && typeof b === 'number') return onNumbers(a, b);
    const symbolic = (typeof a === 'number' ? b : a) as SymbolicSize;
    return shortcut?.(a, b) ?? new SymbolicSize(() => symbolic.term.constant(a).op(operator, [b]));
  };
  return apply as Arithmetic;
}

const without = (neutral: number) => (a: Size, b: Size) => (a === neutral ? b : b === neutral ? a : undefined);

export const plus = arithmetic('Add', (a, b) => a + b, without(0));
export const times = arithmetic('Mul', (a, b) => a * b, without(1));
export const minus = arithmetic(
  'Sub',
  (a, b) => a - b,
  (a, b) => (b === 0 ? a : isSame(a, b) ? 0 : undefined),
);
/** It rounds towards zero. */
export const over = arithmetic(
  'Div',
  (a, b) => Math.trunc(a / b),
  (a, b) => (b === 1 ? a : undefined),
);
export const larger = arithmetic('Max', Math.max);
export const smaller = arithmetic('Min', Math.min);

export function product(sizes: Sizes): Size {
  return sizes.includes(0) ? 0 : sizes.reduce<Size>(times, 1);
}

/** An index that counts from the end of `size` when it is negative, as one that counts from the start. */
export function fromStart(index: Size, size: Size): Size {
  if (typeof index === 'number') return index < 0 ? plus(size, index) : index;
  return new SymbolicSize(() => index.term.add(size).where(index.term.op('Less', [0]), index));
}
