import { within, type EagerError } from '../../protocol/errors.js';
import { missing } from '../autodiff/backward.js';
import type { Differentiable } from '../autodiff/tape.js';
import type { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { derivativeOf } from './derivative.js';
import type { Model } from './model.js';
import { atNode } from './node-errors.js';

export interface CallOptions {
  /** The declared inputs, which are the first. */
  readonly inputNames?: readonly string[];
  /** How many of the outputs are the caller's. */
  readonly resultCount?: number;
  /** Whether its last input is a key, which each run of it draws for itself. */
  readonly draws?: boolean;
  /** May refuse the gradient of an input. */
  readonly whyNot?: (position: number) => string | undefined;
  /** A mistake of the caller's that explains a failure better than the engine can. */
  readonly blame?: () => EagerError | undefined;
}

/** A model as it is called. Its backward pass is another, so gradients of any order are single calls. */
export class Callee implements Differentiable {
  readonly resultCount: number;

  constructor(
    readonly model: Model,
    readonly label: string,
    readonly options: CallOptions = {},
  ) {
    this.resultCount = options.resultCount ?? model.outputs.length;
  }

  explain(error: EagerError): EagerError {
    return (this.options.blame?.() ?? atNode(this.model.graph.node, error)).within(this.label);
  }

  inputsBehind(outputs: readonly boolean[]): readonly boolean[] {
    return this.model.inputsBehind(outputs);
  }

  async backward(
    emitter: EagerEmitter,
    inputs: readonly Handle[],
    wanted: readonly boolean[],
    cotangents: readonly (Handle | undefined)[],
  ): Promise<(Handle | undefined)[]> {
    const label = `the gradient of ${this.label}`;
    try {
      const refusal = wanted.map((isWanted, position) => isWanted && this.options.whyNot?.(position)).find(Boolean);
      if (refusal) throw missing(refusal);
      const { model, gives } = await derivativeOf(emitter, this.model, inputs, {
        wanted,
        given: cotangents.map(Boolean),
      });
      const fed = [...inputs, ...cotangents.filter((cotangent) => cotangent !== undefined)];
      const gradients = model ? await emitter.attempt(() => emitter.call(new Callee(model, label), fed)) : [];
      return gives.map((isGiven) => (isGiven ? gradients.shift() : undefined));
    } catch (error) {
      throw within(label, error);
    }
  }
}
