/** Thrown through synchronous code that needs what only an engine can tell. That code is run again after `wait`. */
export class Unready extends Error {
  constructor(readonly wait: () => Promise<unknown>) {
    super();
  }
}
