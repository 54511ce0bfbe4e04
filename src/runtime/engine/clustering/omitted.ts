/**
 * The results that clusters left inside their graphs, until the server frees them. A failure or a cancellation can take
 * a release back, so each can still be computed, op by op, from its cluster's inputs.
 */
import type { HostTensor } from '../../../protocol/tensor.js';
import type { Programs } from '../programs.js';
import type { TensorStore } from '../store.js';
import type { Stretch } from './stretch.js';

/** What has not been freed after this long is computed, so that it keeps no inputs alive that nobody is charged for. */
const graceMilliseconds = 1000;

export class Omitted {
  readonly #makers = new Map<number, Stretch>();
  /** Oldest first. */
  readonly #debts = new Map<Stretch, { count: number; readonly due: number }>();
  #timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly programs: Programs,
    private readonly tensors: TensorStore,
    private readonly wake: () => void,
  ) {}

  add(stretch: Stretch, ids: readonly number[]): void {
    if (ids.length === 0) return;
    for (const id of ids) this.#makers.set(id, stretch);
    for (const value of stretch.values) if (value) this.tensors.retain(value);
    this.#debts.set(stretch, { count: ids.length, due: performance.now() + graceMilliseconds });
    this.#timer ??= setInterval(this.wake, graceMilliseconds);
  }

  /** Returns whether it was one of these. */
  free(id: number): boolean {
    const stretch = this.#makers.get(id);
    if (!stretch) return false;
    this.#makers.delete(id);
    if (--this.#debts.get(stretch)!.count > 0) return true;
    this.#debts.delete(stretch);
    for (const value of stretch.values) if (value) this.tensors.release(value);
    return true;
  }

  /** The stretch that must be computed for one of these tensors. */
  makerOf(ids: readonly number[]): Stretch | undefined {
    if (this.#makers.size === 0) return undefined;
    for (const id of ids) if (this.#makers.has(id)) return this.#makers.get(id);
    return undefined;
  }

  /** The oldest stretch, if its grace is over. The timer stops once there is none at all. */
  findOverdue(): Stretch | undefined {
    for (const [oldest, { due }] of this.#debts) return due < performance.now() ? oldest : undefined;
    clearInterval(this.#timer);
    this.#timer = undefined;
    return undefined;
  }

  async recover(stretch: Stretch): Promise<void> {
    const values = [...stretch.values] as HostTensor[];
    try {
      for (const { program, inputs, firstOutput } of stretch.members) {
        const taken = inputs.map((slot) => values[slot]!);
        for (const [position, output] of (await this.programs.run(program, taken)).entries()) {
          const id = stretch.ids[firstOutput + position]!;
          values[firstOutput + position] = output;
          if (this.#makers.get(id) === stretch) this.tensors.set(id, output);
        }
      }
    } finally {
      for (const id of stretch.ids) if (this.#makers.get(id) === stretch) this.free(id);
    }
  }
}
