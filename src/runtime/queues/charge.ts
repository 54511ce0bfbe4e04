import { elementOverhead } from '../../protocol/limits.js';
import { byteLengthOf, type HostTensor } from '../../protocol/tensor.js';

export function chargeFor(tensors: readonly HostTensor[]): number {
  return tensors.reduce((total, tensor) => total + elementOverhead + byteLengthOf(tensor), 0);
}
