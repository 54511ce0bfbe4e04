import { range, type Term } from '../../ops/term.js';
import { rule, type Rules } from '../rule.js';

function swapLastAxes(x: Term): Term {
  const last = x.rank - 1;
  return x.transpose([...range(last - 1), last, last - 1]);
}

/** Gemm transposes as it multiplies, so a product of matrices needs no copy. */
function product(a: Term, b: Term, { transA = false, transB = false }): Term {
  if (a.rank === 2 && b.rank === 2) return a.op('Gemm', [b], { transA, transB });
  return (transA ? swapLastAxes(a) : a).matMul(transB ? swapLastAxes(b) : b);
}

/** Treats the batch as more rows. */
function asMatrix(x: Term): Term {
  const columns = x.shape.at(-1)!;
  return x.rank === 2 ? x : x.reshape([x.shape.slice(0, -1).reduce((rows, size) => rows * size, 1), columns]);
}

export const productRules: Rules = {
  MatMul: rule('others', ({ g, inputs: [a, b] }) => {
    // A vector is a matrix of one row on the left, and of one column on the right.
    const left = () => (a.rank === 1 ? a.op('Unsqueeze', [0]) : a);
    const right = () => (b.rank === 1 ? b.op('Unsqueeze', [1]) : b);
    const column = b.rank === 1 ? g.op('Unsqueeze', [-1]) : g;
    const matrix = a.rank === 1 ? column.op('Unsqueeze', [-2]) : column;
    return [
      () => product(matrix, right(), { transB: true }).sumTo(a.shape),
      () => {
        const [rows, cotangent] = b.rank > 2 ? [left(), matrix] : [asMatrix(left()), asMatrix(matrix)];
        const gradient = product(rows, cotangent, { transA: true });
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
