import { exhausted, quote, unknownName, type EagerError } from '../protocol/errors.js';
import type { Limits } from '../protocol/limits.js';

type Noun = 'variable' | 'queue';

/** A tenant's shared variables, or its shared queues, on this task. */
export class SharedObjects<Shared extends { readonly name: string }> {
  readonly #byName = new Map<string, Shared>();

  constructor(
    private readonly noun: Noun,
    protected readonly limits: Limits,
  ) {}

  list(): Shared[] {
    return [...this.#byName.values()];
  }

  find(name: string): Shared | undefined {
    return this.#byName.get(name);
  }

  get(name: string): Shared {
    const found = this.find(name);
    if (!found) throw unknownShared(this.noun, name);
    return found;
  }

  protected add(shared: Shared): void {
    const { names } = this.limits;
    if (this.#byName.size >= names) throw exhausted(`There may be ${names} shared ${this.noun}s (--max-names).`);
    this.#byName.set(shared.name, shared);
  }

  protected take(name: string): Shared {
    const shared = this.get(name);
    this.#byName.delete(name);
    return shared;
  }
}

export function unknownShared(noun: Noun, name: string): EagerError {
  return unknownName(name, `There is no shared ${noun} ${quote(name)}. It was never created, or was deleted.`);
}
