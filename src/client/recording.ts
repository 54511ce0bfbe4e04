/**
 * A traced function's commands are written down, and then sent as one list. So a body that throws has sent nothing,
 * and since no command depends on a shape, one recording can be traced for any shapes.
 */
import type { Result } from '../protocol/commands.js';
import { invalid, type EagerError } from '../protocol/errors.js';
import type { Connection, Outgoing } from './connection.js';
import type { Layout } from './layout.js';
import type { Resource } from './resource.js';

export class Recording {
  readonly commands: Outgoing[] = [];
  outputs: readonly string[] = [];
  /** The variables that a call changes. */
  readonly updates = new Set<string>();
  readonly #made = new Set<Resource>();
  readonly #captured = new Set<Resource>();
  /** Functions outlive the trace that they were made in, unless they are released. */
  readonly #innerFunctions: string[] = [];

  private constructor(
    private readonly connection: Connection,
    private readonly inputs: readonly string[],
    private readonly parent: Recording | undefined,
  ) {}

  /** `body` gives the names of the outputs. Every command that it issues is recorded, through whichever scope. */
  static of(connection: Connection, inputs: readonly string[], body: () => string[]): Recording {
    const recording = new Recording(connection, inputs, connection.recording);
    connection.recording = recording;
    try {
      recording.outputs = body();
      return recording;
    } catch (error) {
      recording.discard();
      throw error;
    } finally {
      for (const resource of recording.#made) resource.release();
      connection.recording = recording.parent;
    }
  }

  noteMade(resource: Resource): void {
    this.#made.add(resource);
  }

  /** What comes from outside stays on the server for as long as the recording may be traced. */
  noteUsed(resource: Resource): void {
    if (this.#made.has(resource) || this.#captured.has(resource)) return;
    this.#captured.add(resource);
    resource.pin();
    this.parent?.noteUsed(resource);
  }

  discard(): void {
    for (const resource of this.#captured) resource.unpin();
    this.#captured.clear();
  }

  /** Makes the function `name` as a part of the recording that this one was made in. */
  traceInside(name: string, layouts: readonly Layout[]): void {
    const parent = this.parent!;
    for (const command of this.#listFor(name, layouts)) parent.commands.push(command);
    parent.#innerFunctions.push(name, ...this.#innerFunctions);
  }

  /** Makes the function `name`, ahead of any commands that are held. */
  trace(name: string, layouts: readonly Layout[]): Promise<Result<'trace.end'> | undefined> {
    const signature = this.connection.traceAhead(this.#listFor(name, layouts));
    // A list that fails leaves its trace open.
    const release = { type: 'release' as const, names: this.#innerFunctions };
    this.connection
      .requestAhead<'trace.abort' | 'release'>([{ type: 'trace.abort', name }, release])
      .catch(() => undefined);
    return signature;
  }

  #listFor(name: string, layouts: readonly Layout[]): Outgoing[] {
    const inputs = layouts.map(({ dtype, shape }, at) => ({ name: this.inputs[at]!, dtype, shape: [...shape] }));
    return [{ type: 'trace.start', name, inputs }, ...this.commands, { type: 'trace.end', outputs: [...this.outputs] }];
  }
}

export function notWhileTracing(what: string): EagerError {
  return invalid(`A function that is being traced cannot ${what}. Do that outside it.`);
}

export function refusePromise(returned: unknown): void {
  if (!(returned instanceof Promise)) return;
  // What it goes on to do fails as well, for the same reason.
  returned.catch(() => undefined);
  throw invalid(
    'A function that is being traced cannot wait or read a tensor, since nothing has a value until it is called. ' +
      'Return the tensor, and read it outside.',
  );
}
