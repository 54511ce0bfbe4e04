/** Refuses inputs that would kill the process, or that ONNX Runtime would silently get wrong. */
import { invalid } from '../../protocol/errors.js';
import { formatShape, type HostTensor } from '../../protocol/tensor.js';
import { elementsOf } from '../../protocol/values.js';
import type { Node } from '../ops/graph.js';

type Inputs = readonly (HostTensor | undefined)[];

/** Returns what is wrong, if anything. */
type Guard = (inputs: readonly [HostTensor, ...Inputs], node: Node) => string | false | undefined;

const negativeSize: Guard = (_, { attributes }) =>
  (attributes.shape as number[]).some((size) => size < 0) && 'No size in "shape" may be negative.';

const guards: Readonly<Record<string, Guard>> = {
  Dropout([, ratio, training]) {
    if (training && training.data.length !== 1) return 'training_mode must be one bool.';
    if (!ratio || !training) return undefined;
    const rate = ratio.data.length === 1 ? (elementsOf(ratio)[0] as number) : NaN;
    return !(rate >= 0 && rate < 1) && 'The ratio must be one number, at least 0 and below 1.';
  },
  Multinomial([{ shape }], { attributes }) {
    if (shape.length !== 2 || shape[1] === 0) return `The input must be [batch,classes], not ${formatShape(shape)}.`;
    return ((attributes.sample_size ?? 1) as number) < 1 && '"sample_size" must be at least 1.';
  },
  RandomNormal: negativeSize,
  RandomUniform: negativeSize,
  Range(inputs) {
    if (inputs.some((input) => input!.data.length !== 1)) return 'start, limit and delta must each be one number.';
    const [start, limit, delta] = inputs.map((input) => elementsOf(input!)[0]) as [number, number, number];
    if (![start, limit, delta].every((value) => Number.isFinite(Number(value)))) return 'The inputs must be finite.';
    return typeof start === 'bigint' && Math.abs(Number(limit - start)) >= 2 ** 63 && 'limit - start must fit int64.';
  },
};

export function guard(node: Node, inputs: Inputs): void {
  for (const input of inputs) {
    // The binding passes strings as C strings in UTF-8, so it would cut or mend these without a word.
    if (Array.isArray(input?.data) && input.data.some((text) => text.includes('\0') || !text.isWellFormed())) {
      throw invalid('An operator cannot take a string that holds a NUL character or half of a surrogate pair.');
    }
  }
  const complaint = guards[node.op]?.(inputs as [HostTensor], node);
  if (complaint) throw invalid(complaint);
}
