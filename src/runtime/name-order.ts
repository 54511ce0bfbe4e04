import type { Command } from '../protocol/commands.js';
import { isRecord } from '../protocol/validate.js';
import { isListName } from './names.js';
import type { Waiter } from './turns.js';

interface Place {
  readonly waiter: Waiter;
  readonly names: Set<string>;
  readonly blockers: Set<Place>;
  readonly followers: Place[];
}

/** The last unaccepted part that writes a name, and those since that read it. */
interface Users {
  writer: Place | undefined;
  readonly readers: Set<Place>;
}

/** Holds a part back until the earlier parts that touch its names are accepted, whatever executors they are on. */
export class NameOrder {
  /** Parts whose names nobody has had to look at yet, in order of arrival. */
  readonly #unexamined = new Set<Waiter>();
  readonly #places = new Map<Waiter, Place>();
  readonly #users = new Map<string, Users>();

  add(waiter: Waiter): void {
    this.#unexamined.add(waiter);
  }

  enforce(): void {
    for (const waiter of this.#unexamined) this.#examine(waiter);
    this.#unexamined.clear();
  }

  blocks(waiter: Waiter): boolean {
    return Boolean(this.#places.get(waiter)?.blockers.size);
  }

  blockersOf(waiter: Waiter): Waiter[] {
    return [...(this.#places.get(waiter)?.blockers ?? [])].map((place) => place.waiter);
  }

  followersOf(waiter: Waiter): Waiter[] {
    return this.#places.get(waiter)?.followers.map((place) => place.waiter) ?? [];
  }

  remove(waiter: Waiter): void {
    if (this.#unexamined.delete(waiter)) return;
    const place = this.#places.get(waiter)!;
    this.#places.delete(waiter);
    for (const name of place.names) {
      const users = this.#users.get(name);
      if (users?.writer === place) users.writer = undefined;
      users?.readers.delete(place);
      if (!users?.writer && !users?.readers.size) this.#users.delete(name);
    }
    for (const follower of place.followers) {
      follower.blockers.delete(place);
      // One that was cancelled may have been standing in for earlier ones.
      for (const blocker of place.blockers) {
        if (!follower.blockers.has(blocker)) blocker.followers.push(follower);
        follower.blockers.add(blocker);
      }
      follower.waiter.wake();
    }
  }

  #examine(waiter: Waiter): void {
    const keyOf = (name: string): string => (isListName(name) ? `${name} ${waiter.list.number}` : name);
    const written = new Set(waiter.commands.flatMap(namesWritten).map(keyOf));
    const mentioned = waiter.commands.flatMap(namesRead).filter((name) => typeof name === 'string');
    const names = new Set(mentioned.map(keyOf));
    const place: Place = { waiter, names, blockers: new Set(), followers: [] };
    this.#places.set(waiter, place);
    for (const name of names) {
      const users = this.#users.get(name) ?? { writer: undefined, readers: new Set() };
      if (users.writer) place.blockers.add(users.writer);
      if (written.has(name)) for (const reader of users.readers) place.blockers.add(reader);
      else users.readers.add(place);
      this.#users.set(name, written.has(name) ? { writer: place, readers: new Set() } : users);
    }
    for (const blocker of place.blockers) blocker.followers.push(place);
  }
}

/** A caller's own words that are no names. A `send` must not wait for a `recv` whose name happens to be its key. */
const notNames = new Set(['type', 'id', 'op', 'key', 'shared', 'as']);

/** Every other field is read, so that a new one is never missed. Some hold other things too. */
function namesRead(command: Command): unknown[] {
  const fields = Object.entries(command).filter(([field]) => !notNames.has(field));
  return fields.flatMap(([field, value]): unknown =>
    field === 'inputs' || field === 'outputs' ? listed(value) : value,
  );
}

/** A call may give these by name. */
function listed(value: unknown): unknown {
  return isRecord(value) ? Object.values(value) : value;
}

type Fields = Partial<Record<'type' | 'name' | 'names' | 'release' | 'outputs' | 'tape' | 'variables', unknown>>;

/** The names that a command binds, frees, or changes the meaning of. */
function namesWritten({ type, name, names, release, outputs, tape, variables }: Fields): string[] {
  if (type === 'read' || type === 'describe') return [];
  return [name, type === 'release' && names, release, listed(outputs), tape, variables]
    .flat()
    .filter((item) => typeof item === 'string');
}
