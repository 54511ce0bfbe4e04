import { createHistogram } from 'node:perf_hooks';

/** How much was done, and how long its rounds took. */
export class Tally {
  #counts = new Map();
  microseconds = createHistogram();

  add(name, amount = 1) {
    this.#counts.set(name, this.of(name) + amount);
  }

  of(name) {
    return this.#counts.get(name) ?? 0;
  }

  round(transport, kind, milliseconds) {
    this.add(`${kind} by ${transport}`);
    this.microseconds.record(Math.ceil(milliseconds * 1000));
  }
}
