import { exhausted } from '../../protocol/errors.js';
import { elementOverhead } from '../../protocol/limits.js';
import { byteLengthOf, type HostTensor } from '../../protocol/tensor.js';

export function chargeFor(tensors: readonly HostTensor[]): number {
  return tensors.reduce((total, tensor) => total + elementOverhead + byteLengthOf(tensor), 0);
}

/** Bounds the bytes that wait in the server. */
export class Quota {
  used = 0;

  constructor(
    private readonly limit: number,
    private readonly holders: string,
    private readonly flag: string,
  ) {}

  /** What is given back may go to twice the limit: it was within it once, and others may have taken its room since. */
  check(bytes: number, isGivenBack: boolean): void {
    if (this.used + bytes > this.limit * (isGivenBack ? 2 : 1))
      throw exhausted(`${this.holders} may hold ${this.limit} bytes together (${this.flag}).`);
  }
}
