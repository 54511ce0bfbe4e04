import { EagerError } from '../../../protocol/errors.js';
import { fixed, over } from '../../ops/sizes.js';
import type { Term } from '../../ops/term.js';
import { once, rule, type Rules } from '../rule.js';
import { ungather } from './placing.js';
import { widened } from './widened.js';

interface RotaryAttributes {
  interleaved: number;
  num_heads?: number;
  rotary_embedding_dim: number;
}

export const rotaryRules: Rules = {
  RotaryEmbedding: rule<RotaryAttributes>('others', ({ g, inputs: [x, cos, sin], optional, attributes }) => {
    const positions = optional[3];
    // Four dimensions are [batch, heads, length, size], and three are [batch, length, heads * size].
    const headAxis = x.rank === 4 ? 1 : 2;
    const heads = x.rank === 4 ? x.shape[1]! : attributes.num_heads!;
    const size = x.rank === 4 ? x.shape[3]! : over(x.shape[2]!, heads);
    const rotated = attributes.rotary_embedding_dim || fixed(size);
    if (rotated % 2 !== 0) {
      throw new EagerError(
        'UNIMPLEMENTED',
        `There is no gradient for rotating an odd number (${rotated}) of features.`,
      );
    }

    /** The first and the second member of each pair that is rotated. */
    const pairs = (term: Term): [Term, Term] => {
      const headed = widened(x.rank === 4 ? term : term.reshape([...x.shape.slice(0, 2), heads, size]));
      const slice = (start: number, end: number, step: number) => headed.op('Slice', [start, end, -1, step]);
      return attributes.interleaved
        ? [slice(0, rotated, 2), slice(1, rotated, 2)]
        : [slice(0, rotated / 2, 1), slice(rotated / 2, rotated, 1)];
    };
    const members = once(() => [...pairs(x), ...pairs(g)] as const);
    const forCache = (cache: Term, formula: (x1: Term, x2: Term, g1: Term, g2: Term) => Term) => () => {
      const perToken = formula(...members()).sum([headAxis]);
      if (!positions) return perToken.cast(cache.dtype);
      return ungather(perToken, positions, 0, cache.shape).cast(cache.dtype);
    };
    return [
      // The transpose of a rotation is the rotation back.
      () => g.op('RotaryEmbedding', [cos, sin.neg(), positions], { ...attributes }),
      forCache(cos, (x1, x2, g1, g2) => g1.mul(x1).add(g2.mul(x2))),
      forCache(sin, (x1, x2, g1, g2) => g2.mul(x1).sub(g1.mul(x2))),
    ];
  }),
};
