import type { Dtype } from './dtypes.js';
import { quote } from './errors.js';

/** A string names a size that is known only when a function is called. null is one with no name. */
export type Dimension = number | string | null;

/** An input or an output of a function. It has no shape when not even its rank is known. */
export interface Port {
  readonly name: string;
  readonly dtype: Dtype;
  readonly shape?: readonly Dimension[] | undefined;
}

export function isConcrete(sizes: readonly Dimension[] | undefined): sizes is readonly number[] {
  return sizes !== undefined && sizes.every((size) => typeof size === 'number');
}

export function formatDimensions(sizes: readonly Dimension[]): string {
  return `[${sizes.map((size) => (typeof size === 'string' ? quote(size) : String(size))).join(',')}]`;
}
