import { isSame, product, type Sizes } from '../../ops/sizes.js';
import type { Term } from '../../ops/term.js';

/**
 * Conv and a batched MatMul leave their output unwritten when they sum over nothing. This gives zeros instead, in the
 * calls where one of `lengths` is 0. A length that is among the sum's own sizes would leave it empty anyway.
 */
export function zeroIfEmpty(sum: Term, shape: Sizes, lengths: Sizes): Term {
  const doubtful = lengths.filter((length) => typeof length !== 'number' && !shape.some((own) => isSame(own, length)));
  return doubtful.length === 0 ? sum : sum.where(sum.constant(product(doubtful), 'int64').op('Greater', [0]));
}
