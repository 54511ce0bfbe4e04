import { fixed, isSame, larger, minus, over, times, type Size } from '../../ops/sizes.js';
import { op, type Term } from '../../ops/term.js';
import { composite, type Rules, type Use } from '../rule.js';
import { positions } from './placing.js';
import { widened } from './widened.js';
import { rotaryRules } from './rotary.js';

interface AttentionAttributes {
  is_causal: number;
  kv_num_heads?: number;
  q_num_heads?: number;
  qk_matmul_output_mode: number;
  scale?: number;
  softcap: number;
}

type Attention = Use<AttentionAttributes>;
type Headed = readonly [batch: Size, heads: Size, length: Size, size: Size];

const lowestFloat16 = -65504;
const lowestFloat32 = -(2 - 2 ** -23) * 2 ** 127;

/** Other dtypes run as ONNX's function body, which differs from the kernel in the corners that ask this. */
function hasKernel({ inputs: [query], optional: [, , , mask] }: Attention): boolean {
  return query.dtype !== 'float64' && (!mask || mask.dtype === 'bool' || mask.dtype === query.dtype);
}

/** [batch, length, heads * size] as [batch, heads, length, size]. */
function splitHeads(x: Term, heads: number | undefined): Term {
  if (x.rank === 4) return x;
  const [batch, length, width] = x.shape;
  return x.reshape([batch!, length!, heads!, over(width!, heads!)]).transpose([0, 2, 1, 3]);
}

function joinHeads(x: Term): Term {
  const [batch, heads, length, size] = x.shape as Headed;
  return x.transpose([0, 2, 1, 3]).reshape([batch, length, times(heads, size)]);
}

/** A product for each head. The heads of `left` that share one of `right` go as more rows, which saves repeating it. */
function groupedProduct(left: Term, right: Term): Term {
  const [batch, heads, rows, inner] = left.shape as Headed;
  const [, groups, , columns] = right.shape as Headed;
  if (isSame(groups, heads)) return left.matMul(right);
  const stacked = left.reshape([batch, groups, times(rows, over(heads, groups)), inner]);
  return stacked.matMul(right).reshape([batch, heads, rows, columns]);
}

/** attn_mask as what it adds to the scores, if it holds numbers, and the keys that it leaves open. */
function readMask(use: Attention, keyCount: Size): { bias?: Term; open?: Term } {
  const given = use.optional[3];
  if (!given) return {};
  const isBool = given.dtype === 'bool';
  const { dtype } = use.inputs[0];
  const short = isBool ? given : widened(given.cast(dtype));
  const missing = use.opset >= 24 ? larger(minus(keyCount, given.shape.at(-1)!), 0) : 0;
  const mask = missing !== 0 ? short.op('Pad', [[0, missing], isBool ? false : '-Infinity', [-1]]) : short;
  if (isBool) return { open: mask };
  // To the kernel the lowest finite number closes a key as -Infinity does.
  const closed = !hasKernel(use) ? '-Infinity' : dtype === 'float16' ? lowestFloat16 : lowestFloat32;
  return { bias: mask, open: mask.op('Greater', [closed]) };
}

/** The conditions that causality and padding put on each pair of a query and a key. */
function positionConditions(use: Attention, queryCount: Size, keyCount: Size): Term[] {
  const [query, , , , pastKey, , unpadded] = use.optional;
  const upTo = (count: Size) => positions(query!, [count]);
  const lengths = unpadded?.op('Unsqueeze', [[1, 2, 3]]);
  const conditions = lengths ? [upTo(keyCount).op('Less', [lengths])] : [];
  if (use.attributes.is_causal !== 1) return conditions;
  // The kernel lines the last query up with the last key that is not padding.
  const offset = lengths && hasKernel(use) ? lengths.sub(queryCount) : (pastKey?.shape[2] ?? 0);
  const latest = upTo(queryCount).op('Unsqueeze', [1]).add(offset);
  return [...conditions, upTo(keyCount).op('LessOrEqual', [latest])];
}

function attention(use: Attention): Term[] {
  const { inputs, optional, attributes } = use;
  const { dtype, rank } = inputs[0];
  const present = (input: Term, past: Term | undefined) => {
    const current = splitHeads(input, attributes.kv_num_heads);
    return past ? op('Concat', [past, current], { axis: 2 }) : current;
  };
  const queries = widened(splitHeads(inputs[0], attributes.q_num_heads));
  const [keys, values] = [present(inputs[1], optional[4]), present(inputs[2], optional[5])];
  const [, , queryCount, size] = queries.shape as Headed;
  const keyCount = keys.shape[2]!;

  const scale = Math.fround(attributes.scale ?? 1 / Math.sqrt(fixed(size)));
  const scores = groupedProduct(queries.mul(scale), widened(keys).transpose([0, 1, 3, 2]));
  const softcap = Math.fround(attributes.softcap);
  const caps = softcap > 0 || (softcap < 0 && !hasKernel(use));
  const capped = caps ? scores.div(softcap).op('Tanh').mul(softcap) : scores;

  const mask = readMask(use, keyCount);
  const open = positionConditions(use, queryCount, keyCount).reduce<Term | undefined>(
    (all, condition) => all?.op('And', [condition]) ?? condition,
    mask.open,
  );
  // A finite floor keeps NaN out of the row of a query with no open key, whose weights are all zero.
  const biased = open ? capped.add((mask.bias ?? capped.constant(0)).where(open, lowestFloat32)) : capped;
  const softmax = biased.op('Softmax');
  const weights = open ? softmax.mul(open.cast(softmax.dtype)) : softmax;
  const y = groupedProduct(weights, widened(values));

  const mode = attributes.qk_matmul_output_mode;
  // The score of a closed key is stuck at the floor.
  const stage =
    mode === 2 && open ? biased.where(open, lowestFloat32) : ([scores, capped, biased, weights][mode] ?? scores);
  return [(rank === 3 ? joinHeads(y) : y).cast(dtype), keys, values, stage.cast(dtype)];
}

export const attentionRules: Rules = { Attention: composite(attention), ...rotaryRules };
