import type { Handle } from '../handle.js';
import type { Task } from '../task.js';
import { PrivateVariable, type DeclaredShape, type Variable } from '../variables/variable.js';
import type { Trace } from './trace.js';

/** What a variable is inside a trace. It starts as an input of the function, and assignments stay in the trace. */
export class StandIn extends PrivateVariable {
  override readonly identity: object;

  constructor(
    readonly real: Variable,
    readonly name: string,
    readonly input: Handle,
    private readonly trace: Trace,
  ) {
    super(input);
    this.identity = real.identity;
  }

  override get declared(): DeclaredShape | undefined {
    return this.real.declared;
  }

  get isAssigned(): boolean {
    return this.read() !== this.input;
  }

  /** No gradient passes through an assignment, in a function as little as eagerly. */
  override assign(task: Task, value: Handle): void {
    this.trace.stopGradient(value, 'assigned');
    super.assign(task, value);
  }
}
