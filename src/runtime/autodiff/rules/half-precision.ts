import type { Term } from '../../ops/term.js';

/** Sums of squares, counts and long chains overflow float16 or drown in its rounding, so they are done in float32. */
export function widened(x: Term): Term {
  return x.dtype === 'float16' ? x.cast('float32') : x;
}
