import { EagerError } from '../../../protocol/errors.js';
import { isFixed, type Sizes } from '../../ops/sizes.js';
import { op, range, type Term } from '../../ops/term.js';
import { rule, type Rules } from '../rule.js';
import { positions } from './placing.js';

const letters = [...'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ'];

/** An equation with its output stated, and a letter for each axis under an ellipsis. */
export function spellOut(equation: string, ranks: readonly number[]): { inputs: string[]; output: string } {
  const [left, right] = equation.replaceAll(' ', '').split('->') as [string, string?];
  const inputs = left.split(',');
  const hidden = inputs.map((labels, at) => ranks[at]! - labels.replace('...', '').length);
  const most = Math.max(...hidden);
  const spare = letters.filter((letter) => !left.includes(letter)).join('');
  if (most > spare.length)
    throw new EagerError('UNIMPLEMENTED', 'The gradient of Einsum needs a letter for each axis.');

  const unrepeated = letters.filter((letter) => left.split(letter).length === 2).join('');
  return {
    inputs: inputs.map((labels, at) => labels.replace('...', spare.slice(most - hidden[at]!, most))),
    output: (right ?? `...${unrepeated}`).replace('...', spare.slice(0, most)),
  };
}

/** Clears what lies off the diagonal of the axes that share a label. */
function onDiagonals(gradient: Term, labels: string, shape: Sizes): Term {
  const along = (axis: number) =>
    positions(
      gradient,
      shape.map((size, other) => (other === axis ? size : 1)),
    );
  return range(labels.length).reduce((kept, axis) => {
    const first = labels.indexOf(labels[axis]!);
    return first === axis ? kept : kept.where(along(axis).op('Equal', [along(first)]));
  }, gradient);
}

export const einsumRules: Rules = {
  // An operand's gradient is the same sum, with the cotangent in its place.
  Einsum: rule<{ equation: string }>('others', ({ g, inputs: operands, attributes }) =>
    operands.map((x, position) => () => {
      if (operands.some(({ size }) => size === 0)) return x.filled(0);
      const { inputs, output } = spellOut(
        attributes.equation,
        operands.map(({ rank }) => rank),
      );
      const [own, others] = [inputs[position]!, inputs.with(position, output).join()];

      // An axis of 1 may have been broadcast, so it is summed. Along one that only x has, the gradient is constant.
      const isFound = (axis: number) =>
        x.shape[axis] !== 1 && others.includes(own[axis]!) && own.indexOf(own[axis]!) === axis;
      const found = [...own].filter((_, axis) => isFound(axis)).join('');
      const missing = range(x.rank).filter((axis) => !isFound(axis));
      const sum = op('Einsum', operands.with(position, g), { equation: `${others}->${found}` });
      const aligned = missing.length > 0 ? sum.op('Unsqueeze', [missing]) : sum;
      const gradient = aligned.expand(x.shape);
      // A symbolic size may turn out to be such a 1.
      return onDiagonals(isFixed(x.shape) ? gradient : gradient.sumTo(x.shape), own, x.shape);
    }),
  ),
};
