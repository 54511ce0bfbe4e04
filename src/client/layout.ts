import type { Dtype } from '../protocol/dtypes.js';
import { isConcrete, type Port } from '../protocol/ports.js';

/** A dtype and a shape. In a function's input, a size may be a name, which stands for any size. */
export interface Layout {
  readonly dtype: Dtype;
  readonly shape: readonly (number | string)[];
}

/** The layout of a function's output, if every call gives the same one. */
export function fixedLayout({ dtype, shape }: Port): Layout | undefined {
  return isConcrete(shape) ? { dtype, shape } : undefined;
}
