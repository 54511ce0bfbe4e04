import { fixed, product } from '../../ops/sizes.js';
import { range, type Term } from '../../ops/term.js';
import { rule, zeros, type Rules } from '../rule.js';
import { classicalRules } from './classical.js';
import { einsumRules } from './einsum.js';
import { zeroIfEmpty } from './empty-sums.js';

function swapLastAxes(x: Term): Term {
  const last = x.rank - 1;
  return x.transpose([...range(last - 1), last, last - 1]);
}

/** Gemm transposes as it multiplies, so a product of matrices needs no copy. */
function multiply(a: Term, b: Term, { transA = false, transB = false }): Term {
  if (a.rank === 2 && b.rank === 2) return a.op('Gemm', [b], { transA, transB });
  const sum = (transA ? swapLastAxes(a) : a).matMul(transB ? swapLastAxes(b) : b);
  const inner = transA ? -2 : -1;
  return zeroIfEmpty(sum, [...a.shape.toSpliced(inner, 1), b.shape.at(transB ? -2 : -1)!], [a.shape.at(inner)!]);
}

/** Treats the batch as more rows. */
function asMatrix(x: Term): Term {
  return x.rank === 2 ? x : x.reshape([product(x.shape.slice(0, -1)), x.shape.at(-1)!]);
}

/** Signed determinants of the minors. Unlike the determinant times the inverse, they hold for a singular matrix too. */
function cofactors(x: Term): Term {
  const [size, batch] = [fixed(x.shape.at(-1)!), x.rank - 2];
  if (size < 2 || x.size === 0) return x.filled(1);
  const allBut = range(size).map((omitted) => range(size).toSpliced(omitted, 1));
  const minors = x.op('Gather', [allBut], { axis: -2 }).op('Gather', [allBut], { axis: -1 });
  const signs = range(size).map((row) => range(size).map((column) => (-1) ** (row + column)));
  return minors
    .transpose([...range(batch), batch, batch + 2, batch + 1, batch + 3])
    .op('Det')
    .mul(signs);
}

export const productRules: Rules = {
  ...classicalRules,
  ...einsumRules,

  Det: rule('inputs', ({ g, inputs: [x] }) => [() => g.op('Unsqueeze', [[-2, -1]]).mul(cofactors(x))]),

  MatMul: rule('others', ({ g, inputs: [a, b] }) => {
    if (g.size === 0) return [zeros(a), zeros(b)];
    // A vector is a matrix of one row on the left, and of one column on the right.
    const left = () => (a.rank === 1 ? a.op('Unsqueeze', [0]) : a);
    const right = () => (b.rank === 1 ? b.op('Unsqueeze', [1]) : b);
    const column = b.rank === 1 ? g.op('Unsqueeze', [-1]) : g;
    const matrix = a.rank === 1 ? column.op('Unsqueeze', [-2]) : column;
    return [
      () => multiply(matrix, right(), { transB: true }).sumTo(a.shape),
      () => {
        const [rows, cotangent] = b.rank > 2 ? [left(), matrix] : [asMatrix(left()), asMatrix(matrix)];
        const gradient = multiply(rows, cotangent, { transA: true });
        return b.rank === 1 ? gradient.reshape(b.shape) : gradient.sumTo(b.shape);
      },
    ];
  }),

  Gemm: rule<{ alpha: number; beta: number; transA: number; transB: number }>(
    'others',
    ({ g, inputs: [a, b, c], attributes: { alpha, beta, transA, transB } }) => [
      () =>
        transA
          ? b.op('Gemm', [g], { alpha, transA: transB, transB: true })
          : g.op('Gemm', [b], { alpha, transB: !transB }),
      () =>
        transB
          ? g.op('Gemm', [a], { alpha, transA: true, transB: transA })
          : a.op('Gemm', [g], { alpha, transA: !transA }),
      () => g.sumTo(c.shape).mul(Math.fround(beta)),
    ],
  ),
};
