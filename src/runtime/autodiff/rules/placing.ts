/** Ways to put a cotangent's elements back where they came from. */
import { isFixed, product, type Sizes } from '../../ops/sizes.js';
import type { Term } from '../../ops/term.js';
import { widened } from './widened.js';

/** An int64 tensor in which each element is its own position in row-major order. `beside` says where the ops go. */
export function positions(beside: Term, shape: Sizes): Term {
  const flat = beside.constant(0, 'int64').op('Range', [product(shape), 1]);
  // Reshape also tells a trace how long the range is.
  return shape.length === 1 && isFixed(shape) ? flat : flat.reshape(shape);
}

/** Moves the elements toward the end of an axis, or toward its start for a negative distance. */
export function shifted(x: Term, axis: number, distance: number, fill = 0): Term {
  return x.op('Pad', [[distance, -distance], fill, [axis]]);
}

/** Scatters onto zeros, adding up at repeated indices. ONNX Runtime's scatters cannot add in float16. */
function accumulate(scatter: string, g: Term, indices: Term, shape: Sizes, attributes = {}): Term {
  const updates = widened(g);
  const sums = updates.filled(0, shape).op(scatter, [indices, updates], { ...attributes, reduction: 'add' });
  return sums.cast(g.dtype);
}

/** The transpose of GatherElements from a tensor of this shape. */
export function ungatherElements(g: Term, indices: Term, axis: number, shape: Sizes): Term {
  return accumulate('ScatterElements', g, indices, shape, { axis });
}

/** The transpose of Gather from a tensor of this shape, along an axis that is counted from the first. */
export function ungather(g: Term, indices: Term, axis: number, shape: Sizes): Term {
  const count = indices.size;
  const gathered = shape.with(axis, count);
  if (product(gathered) === 0) return g.filled(0, shape);
  const updates = g.reshape(gathered);
  // Whole rows, as of an embedding table, need no index for each element.
  if (axis === 0 && shape.length > 1) {
    return accumulate('ScatterND', updates, indices.cast('int64').reshape([count, 1]), shape);
  }
  const line = indices.reshape(gathered.map((size, at) => (at === axis ? size : 1)));
  return ungatherElements(updates, shape.length === 1 ? line : line.expand(gathered), axis, shape);
}
