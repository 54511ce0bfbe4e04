/** Sizes that only a call can tell. */
import { EagerError } from '../../protocol/errors.js';
import type { Dimension } from '../../protocol/ports.js';
import type { Dimensions } from '../handle.js';

/** A size that begins with this has no name, whether a caller wrote it or not. */
const unnamedMark = '?';

let symbolCount = 0;

/** A size that is known to equal only itself. */
export function freshSymbol(): string {
  return `${unnamedMark}${++symbolCount}`;
}

export function isUnnamed(size: Dimension): boolean {
  return size === null || (typeof size === 'string' && size.startsWith(unnamedMark));
}

export function withSymbols(shape: readonly Dimension[] | undefined): Dimensions | undefined {
  return shape?.map((size) => size ?? freshSymbol());
}

export function publicShape(dimensions: Dimensions | undefined): Dimension[] | undefined {
  return dimensions?.map((size) => (isUnnamed(size) ? null : size));
}

/** What two sizes broadcast to, where they do. */
export function broadcastSize(first: number | string, second: number | string): number | string {
  if (first === 1 || first === second) return second;
  if (second === 1 || typeof first === 'number') return first;
  return typeof second === 'number' ? second : freshSymbol();
}

export function broadcast(first: Dimensions | undefined, second: Dimensions | undefined): Dimensions | undefined {
  if (!first || !second) return undefined;
  const length = Math.max(first.length, second.length);
  const sizeOf = (sizes: Dimensions, axis: number) => sizes.at(axis - length) ?? 1;
  return Array.from({ length }, (_, axis) => broadcastSize(sizeOf(first, axis), sizeOf(second, axis)));
}

/** Renames symbols in order of appearance, so that shapes that differ only in their symbols come out the same. */
export class Renumbering {
  readonly #numbered = new Map<string, string>();
  readonly #original = new Map<string, string>();

  apply(dimensions: Dimensions | undefined): Dimensions | undefined {
    return dimensions?.map((size) => {
      if (typeof size === 'number') return size;
      const numbered = this.#numbered.get(size) ?? `${unnamedMark}#${this.#numbered.size}`;
      this.#numbered.set(size, numbered);
      this.#original.set(numbered, size);
      return numbered;
    });
  }

  undo(shape: readonly Dimension[] | undefined): Dimensions | undefined {
    return shape?.map((size) => (typeof size === 'number' ? size : (this.#original.get(size!) ?? freshSymbol())));
  }
}

export function unknownInTrace(what: string): EagerError {
  return new EagerError('UNIMPLEMENTED', `It needs ${what} while the graph is built, and only a call can tell that.`);
}
