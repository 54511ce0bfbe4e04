import { spellOut } from '../../ops/einsum.js';
import { isFixed, type Sizes } from '../../ops/sizes.js';
import { op, range, type Term } from '../../ops/term.js';
import { rule, type Rules } from '../rule.js';
import { onlyAlong, positions } from './placing.js';

/** Clears what lies off the diagonal of the axes that share a label. */
function onDiagonals(gradient: Term, labels: string, shape: Sizes): Term {
  const along = (axis: number) => positions(gradient, onlyAlong(shape, axis));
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
