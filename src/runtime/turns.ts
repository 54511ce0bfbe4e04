/** Decides when each of a session's lists may be accepted. */
import type { Command } from '../protocol/commands.js';
import type { EagerError } from '../protocol/errors.js';
import { isListName } from './names.js';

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
  /** The lists that are not accepted yet, each with the later ones that need its names settled first. */
  readonly #unaccepted = new Map<Waiter, Waiter[]>();
  readonly #blockers = new Map<Waiter, number>();

  arrive(waiter: Waiter): void {
    for (const command of waiter.commands) {
      const executor = executorOf(command);
      let line = this.#lines.get(executor);
      if (!line) this.#lines.set(executor, (line = { waiters: new Set(), unsettled: 0 }));
      line.waiters.add(waiter);
      line.unsettled++;
    }
    // Within one line, the line itself keeps names in order of arrival.
    if (this.#lines.size > 1) {
      for (const [earlier, followers] of this.#unaccepted) {
        if (!conflict(usesOf(earlier), usesOf(waiter))) continue;
        followers.push(waiter);
        this.#blockers.set(waiter, (this.#blockers.get(waiter) ?? 0) + 1);
      }
    }
    this.#unaccepted.set(waiter, []);
  }

  hasTurn(waiter: Waiter, executor: string): boolean {
    return !this.#blockers.has(waiter) && first(this.#lines.get(executor)!.waiters) === waiter;
  }

  accepted(waiter: Waiter): void {
    for (const follower of this.#unaccepted.get(waiter)!) {
      const remaining = this.#blockers.get(follower)! - 1;
      if (remaining > 0) this.#blockers.set(follower, remaining);
      else this.#blockers.delete(follower);
      follower.wake();
    }
    this.#unaccepted.delete(waiter);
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

interface Uses {
  readonly read: Set<string>;
  readonly written: Set<string>;
}

const uses = new WeakMap<Waiter, Uses>();

function usesOf(waiter: Waiter): Uses {
  let found = uses.get(waiter);
  if (found) return found;
  const shared = (names: unknown[]) =>
    new Set(names.filter((name) => typeof name === 'string').filter((name) => !isListName(name)));
  const { commands } = waiter;
  found = {
    read: shared(commands.flatMap(namesRead)),
    written: shared(commands.flatMap(namesWritten)),
  };
  uses.set(waiter, found);
  return found;
}

/** Every field that may hold a name is read, since a needless wait does no harm. Some hold other things too. */
function namesRead(command: Command): unknown[] {
  const fields = Object.entries(command).filter(([field]) => field !== 'type' && field !== 'op' && field !== 'id');
  return fields.flatMap(([, value]): unknown => value);
}

type Fields = Partial<Record<'type' | 'name' | 'names' | 'outputs' | 'tape' | 'variables', unknown>>;

/** The names that a command binds, frees, or changes the meaning of. */
function namesWritten({ type, name, names, outputs, tape, variables }: Fields): string[] {
  if (type === 'read' || type === 'describe') return [];
  return [name, type === 'release' && names, outputs, tape, variables]
    .flat()
    .filter((item) => typeof item === 'string');
}

function conflict(earlier: Uses, later: Uses): boolean {
  const overlap = (some: Set<string>, others: Set<string>): boolean => [...some].some((name) => others.has(name));
  return (
    overlap(later.read, earlier.written) ||
    overlap(later.written, earlier.written) ||
    overlap(later.written, earlier.read)
  );
}
