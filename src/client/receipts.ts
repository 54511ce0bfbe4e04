/**
 * The server stops a list at its first failure, but runs the next list regardless. So that an update need not wait to
 * hear how earlier lists went, each of them ends by binding a receipt: a name that exists only if that list and its
 * group's earlier ones succeeded. An update is preceded by a look at the receipt, which fails if it is missing.
 */

/** One piece of work. Only commands of one group may share a list. */
export interface Group {
  /** The session's own commands could be part of any piece of work. */
  readonly outermost: boolean;
}

/** A group of its own, so that no failure in the same tick aborts the command. */
export function apart(): Group {
  return { outermost: false };
}

const failedGroupsRemembered = 10_000;

export class Receipts {
  /** Each group's last receipt, until it is known to be good or its failure has been thrown. */
  readonly #latest = new Map<Group, string>();
  readonly #failed = new Set<Group>();

  /** Returns the receipt that the new one follows on from. */
  issue(group: Group, name: string): string | undefined {
    const previous = this.#latest.get(group);
    this.#latest.set(group, name);
    return previous;
  }

  settle(group: Group, name: string, succeeded: boolean): void {
    if (this.#latest.get(group) !== name) return;
    if (succeeded) return this.#forget(group);
    if (this.#failed.add(group).size > failedGroupsRemembered) this.#forget(this.#failed.values().next().value!);
  }

  /** What vouches for the work of these groups, or for all work. */
  of(groups: readonly Group[] | 'all'): string[] {
    return groups === 'all' ? [...this.#latest.values()] : groups.flatMap((group) => this.#latest.get(group) ?? []);
  }

  /** The caller has heard of the group's failure, so its updates may go ahead again. */
  acknowledge(group: Group): void {
    this.#forget(group);
    if (group.outermost) this.acknowledgeFailed();
  }

  acknowledgeFailed(): void {
    for (const group of this.#failed) this.#forget(group);
  }

  #forget(group: Group): void {
    this.#latest.delete(group);
    this.#failed.delete(group);
  }
}
