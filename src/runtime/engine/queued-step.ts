import type { HostTensor } from '../../protocol/tensor.js';
import type { ResidentModel } from './models.js';
import type { Source } from './programs.js';
import type { Request, StepRequest, TensorFacts } from './wire.js';

export type Mode = Omit<Extract<Request, { kind: 'mode' }>, 'kind'>;

/** A step in an engine's queue, with all that its numbers stood for when it came. */
export interface QueuedStep {
  readonly request: StepRequest;
  readonly message: { readonly payload: Buffer };
  readonly mode: Mode;
  readonly source: Source | undefined;
  readonly model: ResidentModel | undefined;
  /** Whether it has had its chance to join a cluster. */
  isAlone: boolean;
  onSuccess:
    ((outputs: readonly HostTensor[], facts: readonly TensorFacts[], milliseconds: number) => void) | undefined;
}
