import { randomUUID } from 'node:crypto';
import type { Result } from '../../protocol/commands.js';
import type { Dtype } from '../../protocol/dtypes.js';
import type { EagerError } from '../../protocol/errors.js';
import type { DeviceDescription } from '../../protocol/sessions.js';
import type { HostTensor, Shape } from '../../protocol/tensor.js';
import type { Extent, Inferred, Timing } from '../engine/wire.js';
import type { Model } from '../functions/model.js';
import type { Notes } from '../functions/notes.js';
import type { Graph } from '../ops/graph.js';
import type { Quota } from '../quota.js';
import type { SharedValue } from '../variables/shared.js';

/** Only a trace is given `notes`, which it puts on the nodes. */
export type Computation = { kind: 'run'; graph: Graph; notes?: Notes } | { kind: 'call'; model: Model; notes?: Notes };

export type Work = { kind: 'put'; value: HostTensor } | Computation | { kind: 'read' } | Filling | Question | Errand;

/** Makes a tensor of zeros, and writes its bytes piece by piece. Nothing else may know of it until it is full. */
type Filling = { kind: 'reserve'; shape: Shape } | { kind: 'fill'; offset: number; source: Uint8Array | Extent };

/** A command for another task, which only a remote device is given. */
export interface Errand {
  readonly kind: 'errand';
  readonly guests?: readonly Guest[];
  /** Whether it changes anything but its outputs. */
  readonly hasEffect?: boolean;
  /** It is given the names that its guests, inputs and outputs have there. */
  command(names: { guests: string[]; inputs: string[]; outputs: string[] }): Record<string, unknown>;
}

/** Something that another task must have under a name before it can be used there: a function, a variable or a queue. */
export interface Guest {
  /** Whether nothing but a step that was already queued can want it. */
  readonly isOver?: boolean;
  /** The command that brings it to that incarnation of the task. */
  arrival(name: string, incarnation: string): Record<string, unknown>;
}

/** Work that involves no tensor, and whose failure stops nothing else. The first two infer a model's outputs. */
export type Question =
  | { kind: 'compile'; model: Model }
  /** Also evaluates a model that has no inputs, if its one output has no more elements than `upTo`. */
  | { kind: 'inspect'; bytes: Uint8Array; upTo: number }
  /** Fails if the device is a GPU that cannot run the work. */
  | { kind: 'vet'; work: Computation };

export interface OutputFacts {
  /** Only a trace may not know it. */
  shape: Shape | undefined;
  byteLength: number;
  /** Whether an accelerator's tensor lies in the host's memory. */
  inHostMemory?: boolean | undefined;
}

/** With none of these, the work was dropped. */
export interface Outcome {
  outputs?: readonly OutputFacts[] | undefined;
  value?: HostTensor | undefined;
  inferred?: readonly Inferred[] | undefined;
  /** An errand's. */
  result?: Result | undefined;
  error?: EagerError | undefined;
  timing?: Timing | undefined;
}

export interface TensorId {
  readonly id: number;
  readonly dtype: Dtype;
  /** For an output: how many steps take it, if it has been released. */
  readonly usesLeft: number | null;
}

export interface DeviceStep {
  readonly work: Work;
  readonly inputs: readonly TensorId[];
  readonly outputs: readonly TensorId[];
  /** The command that it is part of. */
  readonly task?: object;
  /** Whether its outcome should have a `timing`. */
  readonly isTimed?: boolean;
  /** What its outputs count towards. */
  readonly quota?: Quota | undefined;
  /** What a device has added to the quota for outputs that are still to be made. `finish` takes it off again. */
  reservedBytes?: number;
  /** Called exactly once, and never before `submit` has returned. */
  finish(outcome: Outcome): void;
}

/** One life of a device, and what a session holds in it. */
export interface Incarnation {
  id: string;
  tensors: number;
  bytes: number;
  /** How many of a GPU's bytes lie in the host's memory. */
  hostBytes?: number;
  /** What its bytes count towards. */
  quota?: Quota | undefined;
  /** Why this life ended, which is also what became of its tensors. */
  failure?: EagerError;
}

export function newIncarnation(): Incarnation {
  return { id: randomUUID(), tensors: 0, bytes: 0 };
}

/** Whatever a tensor can be said to be on. */
export interface Place {
  /** The full name, as in `/job:localhost/replica:0/task:0/device:CPU:0`. */
  readonly name: string;
  readonly type: string;
}

/** Holds tensors by id, and runs graphs on them. */
export interface Device extends Place {
  readonly incarnation: Incarnation;
  /** Whether it takes the work of `Filling`. */
  readonly canFill?: boolean;
  /** Whether it heeds `isTimed`. */
  readonly canTime?: boolean;
  /**
   * Steps in one lane run in order, so one may use the outputs of another that has not finished. Lanes take turns.
   * Once a put, a run or a call has failed, the lane's later ones are dropped until `cancel`.
   */
  submit(lane: number, step: DeviceStep): void;
  /** Why it cannot run the work, if it cannot. A promise says to ask again, once the device has found out. */
  refusal?(work: Computation): EagerError | undefined | Promise<unknown>;
  /** Only a GPU has these two. The second is for a tensor that no step has made, such as a recalled one. */
  describeGpu?(): DeviceDescription['gpu'];
  keepsInHostMemory?(dtype: Dtype, byteLength: number): boolean;
  /** Drops the lane's steps that have not started. */
  cancel(lane: number, spareReads: boolean): void;
  /**
   * Makes the shared value, as it is now, the tensor `id`. Only what the device has not seen of it is moved.
   * This and `remember` are for an engine's device alone.
   */
  recall?(value: SharedValue, id: number): void;
  /** Tells the device that the finished tensor `id` is the shared value as it is now. */
  remember?(value: SharedValue, id: number): void;
  /** No unfinished step may use or make the tensor. */
  free(id: number, byteLength: number): void;
  close(): void;
}

export function describeDevice(device: Device): DeviceDescription {
  const { id, tensors, bytes, hostBytes = 0 } = device.incarnation;
  const gpu = device.describeGpu?.();
  return { name: device.name, type: device.type, incarnation: id, tensors, bytes, ...(gpu && { hostBytes, gpu }) };
}

/** No executor has this lane. */
const questionLane = 0;
let laneCount = 0;

export function newLane(): number {
  return ++laneCount;
}

export function ask(device: Device, work: Question): Promise<Outcome & { inferred: readonly Inferred[] }> {
  return new Promise((resolve, reject) => {
    const finish = ({ inferred, value, error }: Outcome) =>
      error ? reject(error) : resolve({ inferred: inferred!, value });
    device.submit(questionLane, { work, inputs: [], outputs: [], finish });
  });
}
