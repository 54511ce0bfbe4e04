import type { Command } from '../protocol/commands.js';
import { OperandWriter, type Operand } from './operands.js';
import type { Owner } from './resource.js';
import { Tensor } from './tensor.js';

export interface AssignOptions {
  /** The rows to change. Left out, it is the whole variable. */
  rows?: Operand | undefined;
}

/** A tensor that changes. As an operand, or when read, it stands for its value at that point in the order of calls. */
export class Variable extends Tensor {
  /** @internal */
  constructor(
    name: string,
    owner: Owner,
    /** The name by which other sessions know it. */
    readonly shared: string | undefined,
  ) {
    super(name, owner);
  }

  assign(value: Operand, { rows }: AssignOptions = {}): void {
    this.#update('set', value, rows);
  }

  assignAdd(value: Operand, { rows }: AssignOptions = {}): void {
    this.#update('add', value, rows);
  }

  assignSub(value: Operand, { rows }: AssignOptions = {}): void {
    this.#update('sub', value, rows);
  }

  /** Adds one row or several. The first dimension must have been declared `null`. */
  append(value: Operand): void {
    this.#update('append', value, undefined);
  }

  protected override get noun(): string {
    return 'variable';
  }

  #update(mode: Command<'variable.assign'>['mode'], operand: Operand, rows: Operand | undefined): void {
    const { name, owner } = this;
    this.useIn(owner.connection);
    const writer = new OperandWriter(owner.connection);
    const [value, indices] = [writer.write(operand), writer.write(rows)];
    owner.connection.update(
      { type: 'variable.assign', name, value, mode, indices },
      [name],
      writer.groups,
      owner.group,
    );
    writer.finish();
  }
}
