/**
 * Random operators as pure functions of a key. ONNX Runtime's own keep their state in the compiled kernel, so they
 * repeat themselves across kernels and engines, and start over whenever the cache drops one.
 */
import type { Dtype, FloatDtype } from '../../../protocol/dtypes.js';
import type { Node, Value } from '../graph.js';
import { significandBits } from './kernels.js';
import type { Builder, Rewrite } from './rewrite.js';

const increment = 0x9e3779b97f4a7c15n;
const multipliers = [0xbf58476d1ce4e5b9n, 0x94d049bb133111ebn] as const;

/** SplitMix64's outputs 1 to n from the seed `key`, as a tensor of this shape. */
function randomBits({ op, cast, constant }: Builder, key: Value, shape: Value): Value {
  const count = op('ReduceProd', [shape], { keepdims: 0 });
  const counters = op('Reshape', [op('Range', [1, op('Add', [count, 1]), 1]), shape], { allowzero: 1 });
  const fold = (bits: Value, by: number) =>
    op('BitwiseXor', [bits, op('BitShift', [bits, by], { direction: 'RIGHT' })]);
  const state = op('Add', [op('Mul', [cast(counters, 'uint64'), constant(increment, 'uint64')]), key]);
  const mixedOnce = op('Mul', [fold(state, 30), multipliers[0]]);
  const mixedTwice = op('Mul', [fold(mixedOnce, 27), multipliers[1]]);
  return fold(mixedTwice, 31);
}

/** Uniform on [0, 1), in steps that `dtype` holds exactly, so that none rounds up to 1. */
function uniform(builder: Builder, key: Value, shape: Value, dtype: Dtype): Value {
  const { op, cast } = builder;
  const bits = significandBits[dtype as FloatDtype];
  const top = op('BitShift', [randomBits(builder, key, shape), 64 - bits], { direction: 'RIGHT' });
  return op('Mul', [cast(top, workingDtype(dtype)), 2 ** -bits]);
}

/** The Box-Muller transform. */
function normal(builder: Builder, key: Value, shape: Value, dtype: Dtype): Value {
  const { op } = builder;
  const otherKey = op('BitwiseNot', [key]);
  const first = uniform(builder, key, shape, workingDtype(dtype));
  const second = uniform(builder, otherKey, shape, workingDtype(dtype));
  const radius = op('Sqrt', [op('Mul', [op('Log', [op('Sub', [1, first])]), -2])]);
  return op('Mul', [radius, op('Sin', [op('Mul', [second, 2 * Math.PI])])]);
}

function workingDtype(dtype: Dtype): Dtype {
  return dtype === 'float64' ? 'float64' : 'float32';
}

const outputDtype = (node: Node): Dtype => node.outputs[0]!.dtype;

function distribution(draw: (builder: Builder, shape: Value, node: Node) => Value): Rewrite {
  return {
    applies: () => true,
    build(builder, inputs, node) {
      const { op, cast, constant } = builder;
      const shape = node.inputs[0] ? op('Shape', inputs) : constant(node.attributes.shape as number[], 'int64');
      return [cast(draw(builder, shape, node), outputDtype(node))];
    },
  };
}

const normalRewrite = distribution((builder, shape, node) => {
  const { mean, scale } = node.attributes as { mean: number; scale: number };
  return builder.op('Add', [builder.op('Mul', [normal(builder, node.key!, shape, outputDtype(node)), scale]), mean]);
});

const uniformRewrite = distribution((builder, shape, node) => {
  const { op } = builder;
  const { low, high } = node.attributes as { low: number; high: number };
  return op('Add', [op('Mul', [uniform(builder, node.key!, shape, outputDtype(node)), high - low]), low]);
});

export const randomRewrites: Readonly<Record<string, Rewrite>> = {
  RandomNormal: normalRewrite,
  RandomNormalLike: normalRewrite,
  RandomUniform: uniformRewrite,
  RandomUniformLike: uniformRewrite,
  Bernoulli: distribution((builder, shape, { key, inputs: [probability] }) => {
    const noise = uniform(builder, key!, shape, workingDtype(probability!.dtype));
    return builder.op('Less', [noise, builder.cast(probability!, noise.dtype)]);
  }),
  Multinomial: {
    applies: () => true,
    // The Gumbel-max trick: the class whose log-probability plus noise is largest is a draw from the softmax.
    build(builder, [logits], node) {
      const { op, cast } = builder;
      const [batch, classes] = [op('Shape', [logits], { end: 1 }), op('Shape', [logits], { start: 1 })];
      const shape = op('Concat', [batch, [node.attributes.sample_size], classes], { axis: 0 });
      const noise = op('Log', [op('Neg', [op('Log', [uniform(builder, node.key!, shape, 'float64')])])]);
      const scores = op('Sub', [op('Unsqueeze', [cast(logits, 'float64'), 1]), noise]);
      return [cast(op('ArgMax', [scores], { axis: 2, keepdims: 0 }), outputDtype(node))];
    },
  },
  Dropout: {
    applies: (_, inputCount) => inputCount === 3,
    build(builder, [data, ...options], { key }) {
      const { op, cast, constant } = builder;
      const [ratio, training] = options as (Value | null)[];
      const noise = uniform(builder, key!, op('Shape', [data]), workingDtype(data.dtype));
      const asked = ratio ? cast(ratio, noise.dtype) : constant(0.5, noise.dtype);
      const rate = op('Reshape', [op('Where', [training!, asked, 0]), []]);
      const mask = op('GreaterOrEqual', [noise, rate]);
      const factor = op('Div', [cast(mask, noise.dtype), op('Sub', [1, rate])]);
      return [cast(op('Mul', [cast(data, noise.dtype), factor]), data.dtype), mask];
    },
  },
};
