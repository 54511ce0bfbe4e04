import type { Term } from '../../ops/term.js';
import { rule, type Rules } from '../rule.js';

const across = (term: Term, reduction = 'sum'): Term => term.op('AllReduce', [], { reduction });

/** The product of the other components, found without dividing by a zero. */
function productOfOthers(x: Term): Term {
  const isZero = x.op('Equal', [0]);
  const [zeros, nonzero] = [isZero.cast(x.dtype), x.constant(1).where(isZero, x)];
  return across(nonzero, 'prod')
    .div(nonzero)
    .where(across(zeros).op('Equal', [zeros]));
}

/** Only a trace needs this rule. Eagerly, a tape sees the copies and the ops that a parallel device makes AllReduce of. */
export const collectiveRules: Rules = {
  AllReduce: rule<{ reduction: string }>('everything', ({ inputs: [x], y, g, attributes: { reduction } }) => [
    () => {
      if (reduction === 'sum' || reduction === 'mean') return across(g, reduction);
      if (reduction === 'prod') return across(g).mul(productOfOthers(x));
      const won = x.op('Equal', [y]).cast(x.dtype);
      return across(g).mul(won).div(across(won));
    },
  ]),
};
