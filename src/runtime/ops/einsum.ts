/** Einsum's equations. */
import { EagerError, invalid } from '../../protocol/errors.js';
import { broadcastShape, type Shape } from '../../protocol/tensor.js';

const letters = [...'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ'];

/** An equation with its output stated, and a letter for each axis under an ellipsis. */
export function spellOut(equation: string, ranks: readonly number[]): { inputs: string[]; output: string } {
  const [left, right] = equation.replaceAll(' ', '').split('->') as [string, string?];
  const inputs = left.split(',');
  const hidden = inputs.map((labels, at) => ranks[at]! - labels.replace('...', '').length);
  const most = Math.max(...hidden);
  const spare = letters.filter((letter) => !left.includes(letter)).join('');
  if (most > spare.length)
    throw new EagerError('UNIMPLEMENTED', 'There are too few letters to give each axis its own.');

  const unrepeated = letters.filter((letter) => left.split(letter).length === 2).join('');
  return {
    inputs: inputs.map((labels, at) => labels.replace('...', spare.slice(most - hidden[at]!, most))),
    output: (right ?? `...${unrepeated}`).replace('...', spare.slice(0, most)),
  };
}

/** For an equation that suits the operands' ranks. An axis of 1 is broadcast, even if it has a label. */
export function einsumShape(equation: string, shapes: readonly Shape[]): Shape {
  const { inputs, output } = spellOut(
    equation,
    shapes.map(({ length }) => length),
  );
  const sizes = new Map<string, number>();
  for (const [at, labels] of inputs.entries()) {
    for (const [axis, label] of [...labels].entries()) {
      const [size] = broadcastShape([[sizes.get(label) ?? 1], [shapes[at]![axis]!]]) ?? [];
      if (size === undefined) throw invalid(`The axes with the label ${label} have different sizes.`);
      sizes.set(label, size);
    }
  }
  return [...output].map((label) => sizes.get(label)!);
}
