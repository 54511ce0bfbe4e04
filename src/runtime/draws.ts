import { createHash, randomUUID } from 'node:crypto';
import { viewAs, type HostTensor } from '../protocol/tensor.js';

/** The keys that a session's random ops draw from. Each follows from the seed and the number of the draw. */
export class Draws {
  readonly #seed: string;
  #count = 0;

  constructor(seed: number | bigint | string | undefined) {
    this.#seed = seed === undefined ? randomUUID() : String(BigInt(seed));
  }

  /** An op with a `seed` attribute of its own gets the same key every time, and is not counted. */
  nextKey(ownSeed: number | bigint | undefined): HostTensor {
    const source = ownSeed === undefined ? `session ${this.#seed} draw ${this.#count++}` : `op ${ownSeed}`;
    return {
      dtype: 'uint64',
      shape: [],
      data: viewAs('uint64', createHash('sha256').update(source).digest().subarray(0, 8)),
    };
  }
}
