/** What each mode of `variable.assign` accepts, and the value that it leads to. */
import { invalid } from '../../protocol/errors.js';
import { formatDimensions } from '../../protocol/ports.js';
import { formatShape, sameShape, type Shape } from '../../protocol/tensor.js';
import { scatterRows } from '../autodiff/rules/placing.js';
import { op, type Term } from '../ops/term.js';
import { fits, type DeclaredShape } from './variable.js';

export type Mode = 'set' | 'add' | 'sub' | 'append';

export interface Shapes {
  declared: DeclaredShape;
  current: Shape | undefined;
  value: Shape;
  indices: Shape | undefined;
}

/** A scalar may be added to every element, or put in some rows. Nothing else is broadcast. */
export function checkShapes(mode: Mode, { declared, current, value, indices }: Shapes): void {
  const refuse = (expected: string): never => {
    throw invalid(`The value has the shape ${formatShape(value)}, but must have ${expected}.`);
  };
  if (mode === 'set' && !indices) return fits(value, declared) ? undefined : refuse(formatDimensions(declared));
  if (mode !== 'append' && !indices) {
    return value.length === 0 || sameShape(value, current!) ? undefined : refuse(formatShape(current!));
  }

  if (declared.length === 0) throw invalid('The variable is a scalar, and has no rows.');
  const row = current!.slice(1);
  if (mode === 'append') {
    if (declared[0] !== null)
      throw invalid('To append to a variable, create it with null as the first size in "shape".');
    return sameShape(value, row) || fits(value, [null, ...row]) ? undefined : refuse(formatShape(['rows', ...row]));
  }
  if (indices!.length > 1) throw invalid(`"indices" must be a list of rows, not of shape ${formatShape(indices!)}.`);
  const rows = [indices![0] ?? 1, ...row];
  const isOneRow = rows[0] === 1 && sameShape(value, row);
  if (value.length > 0 && !isOneRow && !sameShape(value, rows)) refuse(formatShape(rows));
}

export function combined(current: Term, mode: 'add' | 'sub', value: Term): Term {
  return mode === 'add' ? current.add(value) : current.sub(value);
}

/** One row may come without its first axis. */
export function appended(current: Term, rank: number, value: Term): Term {
  return op('Concat', [current, value.expand(new Array<number>(rank).fill(1))], { axis: 0 });
}

/** A row that is named twice gets both additions, or the later value. */
export function withRows(current: Term, mode: Exclude<Mode, 'append'>, indices: Term, value: Term): Term {
  const list = indices.cast('int64').op('Reshape', [-1]);
  const rows = (mode === 'sub' ? value.subFrom(0) : value).op('Expand', [current.op('Gather', [list]).op('Shape')]);
  return scatterRows(current, list.op('Unsqueeze', [1]), rows, mode === 'set' ? 'none' : 'add');
}
