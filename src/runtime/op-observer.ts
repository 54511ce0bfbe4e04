import type { EagerError } from '../protocol/errors.js';
import type { Handle } from './handle.js';
import { explainFailure } from './ops/explain.js';
import type { Graph } from './ops/graph.js';
import { rememberShapes } from './ops/shapes.js';
import { kernelSignature, type Signature } from './ops/signatures.js';
import type { StepObserver } from './task.js';

/** What an op's step needs when it has ended. */
export class OpObserver implements StepObserver {
  constructor(
    readonly signature: Signature,
    /** null is an input that was skipped. */
    readonly inputs: readonly (Handle | null)[],
    private readonly names: readonly unknown[],
    private readonly subject: string | undefined,
    /** Given when the output shapes could not be told beforehand. */
    private readonly unpredicted: Graph | undefined,
  ) {}

  explain(error: EagerError): EagerError {
    const explained = explainFailure(this.signature, this.inputs, this.names, error);
    return this.subject === undefined ? explained : explained.within(this.subject);
  }

  succeeded(outputs: readonly Handle[]): void {
    if (this.unpredicted) rememberShapes(kernelSignature(this.signature), this.unpredicted, this.inputs, outputs);
  }
}
