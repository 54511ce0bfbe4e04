import { dtypeOfOnnxNumber, storage } from '../../protocol/dtypes.js';
import type { Dimension } from '../../protocol/ports.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { CompiledModel } from './onnxruntime.js';

/** Tells how many bytes a model will give, counting the outputs whose sizes are fixed or are those of its inputs. */
export function callSizer({ inferred, inputSymbols }: CompiledModel): (inputs: readonly HostTensor[]) => number {
  const places = new Map<Dimension, readonly [input: number, axis: number]>(
    inputSymbols.flatMap((symbols, input) => symbols.map((symbol, axis) => [symbol, [input, axis]] as const)),
  );
  const known = inferred.flatMap(({ elementType, sizes }) => {
    const dtype = dtypeOfOnnxNumber(elementType);
    if (!dtype || dtype === 'string' || sizes.some((size) => typeof size !== 'number' && !places.has(size))) return [];
    let bytes = storage[dtype].BYTES_PER_ELEMENT;
    for (const size of sizes) if (typeof size === 'number') bytes *= size;
    return { bytes, factors: sizes.filter((size) => typeof size !== 'number').map((size) => places.get(size)!) };
  });
  return (inputs) => {
    let total = 0;
    for (const { bytes, factors } of known) {
      total += factors.reduce((product, [input, axis]) => product * (inputs[input]!.shape[axis] ?? 0), bytes);
    }
    return total;
  };
}
