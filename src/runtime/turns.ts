/** Decides when each of a session's lists may be accepted. */
import type { Command } from '../protocol/commands.js';
import type { EagerError } from '../protocol/errors.js';
import { NameOrder } from './name-order.js';

/** Stands for a session's own executor. No name is empty. */
export const ownExecutor = '';

export interface Waiter {
  readonly commands: readonly Command[];
  wake(): void;
  /** Drops the commands that are not accepted yet. */
  stop(error: EagerError): void;
}

interface Line {
  /** In order of arrival. The first one has the turn. */
  readonly waiters: Set<Waiter>;
  unsettled: number;
}

export function executorOf(command: Command): string {
  return command.executor ?? ownExecutor;
}

/**
 * A list takes its place in the line of each of its executors as it arrives, and waits only ever for earlier lists,
 * so there can be no deadlock. Lines go by name, since an executor may not exist yet when its first commands arrive.
 */
export class Turns {
  readonly #lines = new Map<string, Line>();
  readonly #order = new NameOrder();

  arrive(waiter: Waiter): void {
    for (const command of waiter.commands) {
      const executor = executorOf(command);
      let line = this.#lines.get(executor);
      if (!line) this.#lines.set(executor, (line = { waiters: new Set(), unsettled: 0 }));
      line.waiters.add(waiter);
      line.unsettled++;
    }
    this.#order.add(waiter);
    // Within one line, the line itself keeps names in order of arrival.
    if (this.#lines.size > 1) this.#order.enforce();
  }

  hasTurn(waiter: Waiter, executor: string): boolean {
    return !this.#order.blocks(waiter) && first(this.#lines.get(executor)!.waiters) === waiter;
  }

  accepted(waiter: Waiter): void {
    this.#order.remove(waiter);
  }

  settled(executor: string): void {
    this.#lines.get(executor)!.unsettled--;
    this.#tidy(executor);
  }

  leave(waiter: Waiter, executor: string): void {
    const line = this.#lines.get(executor);
    if (!line?.waiters.delete(waiter)) return;
    first(line.waiters)?.wake();
    this.#tidy(executor);
  }

  /** How many of an executor's commands have arrived and not yet finished. */
  unsettled(executor: string): number {
    return this.#lines.get(executor)?.unsettled ?? 0;
  }

  waitersFor(executor: string): Waiter[] {
    return [...(this.#lines.get(executor)?.waiters ?? [])];
  }

  #tidy(executor: string): void {
    const line = this.#lines.get(executor)!;
    if (line.unsettled === 0 && line.waiters.size === 0) this.#lines.delete(executor);
  }
}

function first<Item>(items: Set<Item>): Item | undefined {
  return items.values().next().value;
}
