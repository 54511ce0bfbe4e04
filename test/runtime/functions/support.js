import { op, traced } from '../../support.js';

export const [scalar, vector, fetch] = [['float32'], (size) => ['float32', size], true];

/** The values that a list's last command fetched, or the list's error. */
export function fetched({ error, results }) {
  if (error) return error;
  const last = results.at(-1);
  return last.outputs ? last.outputs.map((output) => output && output.data) : last.data;
}

export const sums = traced(
  'sums',
  { a: scalar, b: scalar },
  [op('Add', ['a', 'b'], ['ab']), op('Add', ['b', 'b'], ['bb'])],
  ['ab', 'bb'],
);
export const square = traced('square', { x: vector('n') }, [op('Mul', ['x', 'x'], ['y'])], 'y');
