/** Integer operators whose kernels are missing, lose digits, or can kill the process. */
import { bitsOf, isInteger, type Dtype, type IntegerDtype } from '../../../protocol/dtypes.js';
import { invalid } from '../../../protocol/errors.js';
import type { Node, TypeBindings, Value } from '../graph.js';
import { axesOf, type Builder, type Rewrite } from './rewrite.js';

const isIntegral = ({ T }: TypeBindings): boolean => isInteger(T!);
const canTrap = ({ T }: TypeBindings): boolean => T === 'int32' || T === 'int64';

/** The lowest integer divided by -1 raises SIGFPE. So divide by 1 instead, and multiply by the sign, which wraps. */
function withoutMinusOne({ op, constant }: Builder, divisor: Value): { sign: Value; safeDivisor: Value } {
  const sign = op('Where', [op('Equal', [divisor, -1]), constant(-1, divisor.dtype), 1]);
  return { sign, safeDivisor: op('Mul', [divisor, sign]) };
}

function divide(builder: Builder, dividend: Value, divisor: Value): Value {
  const { sign, safeDivisor } = withoutMinusOne(builder, divisor);
  return builder.op('Mul', [builder.kernel('Div', [dividend, safeDivisor]), sign]);
}

/** The kernel sums in float64. Limbs of 22 bits keep every sum of up to 2^31 elements exact there. */
function sumExactly(builder: Builder, data: Value, node: Node): Value {
  const { op, kernel, cast } = builder;
  const { axes, options } = axesOf(node);
  const bits = cast(data, 'uint64');
  let total: Value | undefined;
  for (let shift = 0; shift < bitsOf(data.dtype as IntegerDtype); shift += 22) {
    const limb = op('BitwiseAnd', [op('BitShift', [bits, shift], { direction: 'RIGHT' }), 2 ** 22 - 1]);
    const sum = kernel('ReduceSum', [cast(limb, 'int64'), axes], options);
    const part = op('Mul', [sum, 2 ** shift]);
    total = total ? op('Add', [total, part]) : part;
  }
  return cast(total!, data.dtype);
}

function sumOf(term: (builder: Builder, data: Value) => Value): Rewrite {
  return {
    applies: isIntegral,
    build: (builder, [data], node) => [sumExactly(builder, term(builder, data), node)],
  };
}

function scale({ op }: Builder, value: Value, factor: unknown, dtype: Dtype): Value {
  if (!Number.isSafeInteger(factor)) throw invalid(`With ${dtype} inputs, "alpha" and "beta" must be whole numbers.`);
  return factor === 1 ? value : op('Mul', [value, factor as number]);
}

export const integerRewrites: Readonly<Record<string, Rewrite>> = {
  Div: { applies: canTrap, build: (builder, [a, b]) => [divide(builder, a, b)] },
  Mod: {
    applies: (types) => canTrap(types) || types.T === 'uint64',
    build(builder, [a, b], { attributes }) {
      const { op, kernel } = builder;
      // With `fmod` the kernel goes through float64, and rounds.
      if (attributes.fmod) return [op('Sub', [a, op('Mul', [op('Div', [a, b]), b])])];
      return [kernel('Mod', [a, a.dtype === 'uint64' ? b : withoutMinusOne(builder, b).safeDivisor])];
    },
  },
  // The kernel counts its steps in float64, which holds the span far more often than it does the ends.
  Range: {
    applies: ({ T }) => T === 'int64',
    build: ({ op, kernel }, [start, limit, delta]) => [
      op('Add', [kernel('Range', [0, op('Sub', [limit, start]), delta!]), start]),
    ],
  },
  PRelu: {
    applies: (types) => isIntegral(types) || types.T === 'float64',
    build: ({ op }, [x, slope]) => [op('Where', [op('Greater', [x, 0]), x, op('Mul', [x, slope])])],
  },
  Gemm: {
    applies: isIntegral,
    build(builder, [a, b, c], { attributes: { alpha, beta, transA, transB } }) {
      const { op } = builder;
      // An explicit permutation refuses an operand that is no matrix, as Gemm does.
      const matrix = (value: Value, flip: unknown) => op('Transpose', [value], { perm: flip ? [1, 0] : [0, 1] });
      const product = scale(builder, op('MatMul', [matrix(a, transA), matrix(b, transB)]), alpha, a.dtype);
      return [c ? op('Add', [product, scale(builder, c, beta, a.dtype)]) : product];
    },
  },
  // These load only at opset 18, where ONNX defines them through float64 too.
  ReduceLogSumExp: {
    applies: ({ T }) => T === 'uint32' || T === 'uint64',
    build({ kernel, cast }, [data], node) {
      const { axes, options } = axesOf(node);
      return [kernel('ReduceLogSumExp', [cast(data, 'float64'), axes], options)];
    },
  },
  ReduceSum: sumOf((_, data) => data),
  ReduceL1: sumOf(({ op }, data) => op('Abs', [data])),
  ReduceSumSquare: sumOf(({ op }, data) => op('Mul', [data, data])),
};
