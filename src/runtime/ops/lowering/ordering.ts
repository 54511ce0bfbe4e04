/**
 * ONNX Runtime's vectorised int64 comparison takes the low 32 bits for a signed number, so its Max of 0 and
 * 3,000,000,000 is 0. `Greater` and `Less` are right, and so is every narrower dtype.
 */
import type { TypeBindings, Value } from '../graph.js';
import { axesOf, type Builder, type Rewrite } from './rewrite.js';

const isLong = ({ T }: TypeBindings): boolean => T === 'int64';

function extreme(comparison: 'Greater' | 'Less'): Rewrite {
  return {
    applies: isLong,
    build: ({ op }, inputs) => [
      (inputs as readonly Value[]).reduce((a, b) => op('Where', [op(comparison, [a, b]), a, b])),
    ],
  };
}

/** Splits a value into two int32s that order as it does: the high half first, and the low one among ties. */
function halves({ op, cast }: Builder, value: Value): [high: Value, low: Value] {
  const bits = cast(value, 'uint64');
  const high = op('BitShift', [bits, 32], { direction: 'RIGHT' });
  return [cast(high, 'int32'), cast(op('BitwiseXor', [bits, 2 ** 31]), 'int32')];
}

function reduceToExtreme(reduction: string, worst: number): Rewrite {
  return {
    // uint32 has no kernel, and would be widened to int64.
    applies: (types) => isLong(types) || types.T === 'uint32',
    build(builder, [data], node) {
      const { op, cast } = builder;
      const { axes, options } = axesOf(node);
      const reduce = (value: Value, more = {}) => op(reduction, [value, axes], { ...options, ...more });
      const [high, low] = halves(builder, data);
      const contenders = op('Where', [op('Equal', [high, reduce(high, { keepdims: 1 })]), low, worst]);
      const top = op('Mul', [cast(reduce(high), 'int64'), 2 ** 32]);
      return [op('Add', [top, op('Add', [cast(reduce(contenders), 'int64'), 2 ** 31])])];
    },
  };
}

export const orderingRewrites: Readonly<Record<string, Rewrite>> = {
  Max: extreme('Greater'),
  Min: extreme('Less'),
  ReduceMax: reduceToExtreme('ReduceMax', -(2 ** 31)),
  ReduceMin: reduceToExtreme('ReduceMin', 2 ** 31 - 1),
  Relu: { applies: isLong, build: ({ op }, [x]) => [op('Max', [x, 0])] },
  Sign: { applies: isLong, build: ({ op }, [x]) => [op('Clip', [x, -1, 1])] },
  Clip: {
    applies: isLong,
    build({ op }, [x, ...bounds]) {
      const [least, most] = (bounds as (Value | null)[]).map((bound) => bound && op('Reshape', [bound, []]));
      const raised = least ? op('Max', [x, least]) : x;
      return [most ? op('Min', [raised, most]) : raised];
    },
  },
};
