/** Ways to put a cotangent's elements back where they came from. */
import { elementCount, type Shape } from '../../../protocol/tensor.js';
import type { Term } from '../../ops/term.js';
import { widened } from './widened.js';

/** An int64 tensor in which each element is its own position in row-major order. `beside` says where the ops go. */
export function positions(beside: Term, shape: Shape): Term {
  const flat = beside.constant(0, 'int64').op('Range', [elementCount(shape), 1]);
  return shape.length === 1 ? flat : flat.reshape(shape);
}

/** Moves the elements toward the end of an axis, or toward its start for a negative distance. */
export function shifted(x: Term, axis: number, distance: number, fill = 0): Term {
  return x.op('Pad', [[distance, -distance], fill, [axis]]);
}

/** The transpose of GatherElements from a tensor of this shape. Repeated indices add up. */
export function ungatherElements(g: Term, indices: Term, axis: number, shape: Shape): Term {
  // ONNX Runtime's scatters cannot add in float16.
  const updates = widened(g);
  return updates.filled(0, shape).op('ScatterElements', [indices, updates], { axis, reduction: 'add' }).cast(g.dtype);
}

/** The transpose of Gather from a tensor of this shape, along an axis that is counted from the first. */
export function ungather(g: Term, indices: Term, axis: number, shape: Shape): Term {
  const gathered = shape.with(axis, indices.size);
  if (elementCount(gathered) === 0) return g.filled(0, shape);
  const line = indices.reshape(gathered.map((size, at) => (at === axis ? size : 1)));
  return ungatherElements(g.reshape(gathered), shape.length === 1 ? line : line.expand(gathered), axis, shape);
}
