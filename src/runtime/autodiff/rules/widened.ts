import type { Term } from '../../ops/term.js';

/** float16 counts exactly only to 2048 and overflows past 65504, so counts and powers are worked out in float32. */
export function widened(x: Term): Term {
  return x.dtype === 'float16' ? x.cast('float32') : x;
}
