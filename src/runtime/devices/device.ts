import type { EagerError } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { TensorFacts } from '../engine/wire.js';
import type { Graph } from '../ops/graph.js';
import type { SharedValue } from '../variables/shared.js';

export type Work = { kind: 'put'; value: HostTensor } | { kind: 'run'; graph: Graph } | { kind: 'read' };

/** With none of these, the work was dropped. */
export interface Outcome {
  outputs?: readonly TensorFacts[] | undefined;
  value?: HostTensor | undefined;
  error?: EagerError | undefined;
}

export interface TensorId {
  readonly id: number;
}

export interface DeviceStep {
  readonly work: Work;
  readonly inputs: readonly TensorId[];
  readonly outputs: readonly TensorId[];
  /** Called exactly once, and never before `submit` has returned. */
  finish(outcome: Outcome): void;
}

/** One life of a device, and what a session holds in it. */
export interface Incarnation {
  readonly id: string;
  tensors: number;
  bytes: number;
  /** Why this life ended, which is also what became of its tensors. */
  failure?: EagerError;
}

/** Holds tensors by id, and runs graphs on them. */
export interface Device {
  /** The full name, as in `/job:localhost/replica:0/task:0/device:CPU:0`. */
  readonly name: string;
  readonly type: string;
  readonly incarnation: Incarnation;
  /**
   * Steps in one lane run in order, so one may use the outputs of another that has not finished. Lanes take turns.
   * Once a put or a run has failed, the lane's later ones are dropped until `cancel`.
   */
  submit(lane: number, step: DeviceStep): void;
  /** Drops the lane's steps that have not started. */
  cancel(lane: number, spareReads: boolean): void;
  /** Makes the shared value, as it is now, the tensor `id`. Only what the device has not seen of it is moved. */
  recall(value: SharedValue, id: number): void;
  /** Tells the device that the finished tensor `id` is the shared value as it is now. */
  remember(value: SharedValue, id: number): void;
  /** No unfinished step may use or make the tensor. */
  free(id: number, byteLength: number): void;
  close(): void;
}
