import { EagerError, quote } from '../../protocol/errors.js';
import { Tape } from '../autodiff/tape.js';
import { Names, type Journal, type Resource } from '../names.js';
import { Variable } from '../variables/variable.js';
import type { Trace } from './trace.js';

/** A list's view of names inside a trace. The trace's own hide those around it, and end with it. */
export class TraceNames extends Names {
  constructor(
    private readonly trace: Trace,
    private readonly outer: Names,
    limit: number,
  ) {
    super(trace.namespace, limit);
  }

  override find(name: string): Resource | undefined {
    const own = this.own(name);
    if (own) return own;
    const resource = this.outer.find(name);
    if (resource instanceof Variable) return this.trace.standIn(resource, name);
    if (!(resource instanceof Tape)) return resource;
    throw new EagerError(
      'FAILED_PRECONDITION',
      `The tape ${quote(name)} was started outside the trace, and records nothing in it.`,
    );
  }

  override unbind(journal: Journal, name: string): void {
    if (this.own(name)) super.unbind(journal, name);
    else this.outer.unbind(journal, name);
  }
}
