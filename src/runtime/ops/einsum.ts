/** Einsum's equations. */
import { EagerError, invalid } from '../../protocol/errors.js';
import { broadcastSize } from '../functions/symbols.js';
import type { Dimensions } from '../handle.js';

const letters = [...'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ'];

/** An equation with its output stated, and a letter for each axis under an ellipsis. */
export function spellOut(equation: string, ranks: readonly number[]): { inputs: string[]; output: string } {
  const [left, right] = equation.replaceAll(' ', '').split('->') as [string, string?];
  const inputs = left.split(',');
  const hidden = inputs.map((labels, position) => ranks[position]! - labels.replace('...', '').length);
  const most = Math.max(...hidden);
  const spare = letters.filter((letter) => !left.includes(letter)).join('');
  if (most > spare.length)
    throw new EagerError('UNIMPLEMENTED', 'There are too few letters to give each axis its own.');

  const unrepeated = letters.filter((letter) => left.split(letter).length === 2).join('');
  return {
    inputs: inputs.map((labels, position) => labels.replace('...', spare.slice(most - hidden[position]!, most))),
    output: (right ?? `...${unrepeated}`).replace('...', spare.slice(0, most)),
  };
}

/**
 * For an equation that suits the operands' ranks. The kernel broadcasts an axis of 1 even if it has a label, which
 * ONNX's inference does not. Only symbols among the operands' sizes give symbols.
 */
export function einsumShape(equation: string, shapes: readonly Dimensions[]): Dimensions {
  const ranks = shapes.map(({ length }) => length);
  const { inputs, output } = spellOut(equation, ranks);
  const sizes = new Map<string, number | string>();
  for (const [position, labels] of inputs.entries()) {
    for (const [axis, label] of [...labels].entries()) {
      const own = shapes[position]![axis]!;
      const size = broadcastSize(sizes.get(label) ?? 1, own);
      if (typeof own === 'number' && own !== 1 && own !== size) {
        throw invalid(`The axes with the label ${label} have different sizes.`);
      }
      sizes.set(label, size);
    }
  }
  return [...output].map((label) => {
    const size = sizes.get(label);
    if (size === undefined) throw invalid(`The output has the label ${label}, which no axis of an input has.`);
    return size;
  });
}
