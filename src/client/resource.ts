import { invalid } from '../protocol/errors.js';
import type { Connection } from './connection.js';
import type { Group } from './receipts.js';

/** What holds resources, and frees them when it ends. */
export interface Owner {
  readonly connection: Connection;
  readonly resources: Set<Resource>;
  readonly group: Group;
}

/** Something on the server that a scope owns. */
export abstract class Resource {
  #owner: Owner | undefined;

  /** @internal */
  constructor(owner: Owner) {
    this.moveTo(owner);
  }

  /** Ops that were already called still get their input. Releasing twice does nothing. */
  release(): void {
    const owner = this.#owner;
    if (!owner) return;
    for (const name of this.names()) owner.connection.release(name);
    owner.resources.delete(this);
    this.#owner = undefined;
  }

  [Symbol.dispose](): void {
    this.release();
  }

  /** @internal */
  get owner(): Owner {
    if (this.#owner) return this.#owner;
    throw invalid(`This ${this.noun} was released, or its scope has ended. Return it from the scope to keep it.`);
  }

  /** @internal */
  moveTo(owner: Owner): void {
    this.#owner?.resources.delete(this);
    this.#owner = owner;
    owner.resources.add(this);
  }

  /** @internal */
  checkSession(connection: Connection): void {
    if (this.owner.connection !== connection) throw invalid(`This ${this.noun} belongs to another session.`);
  }

  protected abstract get noun(): string;

  /** What it holds on the server. */
  protected abstract names(): readonly string[];
}
