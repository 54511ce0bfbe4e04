/** How long a process stays awake for an answer. Waking a sleeping core costs several times what a small op does. */
const vigilMilliseconds = 0.3;

/** Keeps the event loop polling for a moment. */
export class Vigil {
  #until: number | undefined;

  extend(): void {
    if (this.#until === undefined) setImmediate(this.#poll);
    this.#until = performance.now() + vigilMilliseconds;
  }

  readonly #poll = (): void => {
    if (performance.now() < this.#until!) setImmediate(this.#poll);
    else this.#until = undefined;
  };
}
