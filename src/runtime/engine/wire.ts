/** What the server and an engine say to each other. */
import type { Dtype } from '../../protocol/dtypes.js';
import type { ErrorBody } from '../../protocol/errors.js';
import type { Dimension } from '../../protocol/ports.js';
import type { Shape } from '../../protocol/tensor.js';
import type { WireTensor } from './pipe.js';

export const providers = ['cuda', 'webgpu'] as const;
export type Provider = (typeof providers)[number];

export interface GpuSettings {
  provider: Provider;
  index: number;
  memoryBytes: number;
}

/**
 * The dtypes that stay on the GPU between runs. The binding can leave nothing on a CUDA GPU. WebGPU has no 64-bit
 * arithmetic, so int64 serves there only for sizes and indices, which are read on the host.
 */
export const gpuDtypes: Readonly<Record<Provider, readonly Dtype[]>> = {
  cuda: [],
  webgpu: ['float32', 'float16', 'int32', 'uint32', 'uint8', 'bool'],
};

export function isKeptOnGpu(provider: Provider, dtype: Dtype, byteLength: number): boolean {
  return byteLength > 0 && gpuDtypes[provider].includes(dtype);
}

/** A range of a file that the server holds open. */
export interface Extent {
  path: string;
  position: number;
  length: number;
}

export interface TensorFacts {
  shape: Shape;
  byteLength: number;
  inHostMemory?: boolean;
}

export interface Precautions {
  /** The nodes that each call's inputs must suit, from `encodeGuarded`. */
  guards: string;
  /** Whether a model must run on one thread. */
  serial: boolean;
  /** ONNX Runtime's names for the rewrites that would get it wrong. */
  skippedFusions: string[];
}

/** What ONNX's inference found of a value. A scalar and an unknown rank both have no sizes. */
export interface Inferred {
  /** ONNX's number for its dtype, and 0 when it is no tensor. */
  elementType: number;
  sizes: Dimension[];
}

export interface Clustering {
  readonly minimumSize: number;
  readonly foldsConstants: boolean;
}

export interface RunFields {
  kind: 'run';
  graph: number;
  inputs: readonly number[];
  outputs: readonly number[];
  /** For each output that has been released, how many steps take it. It is only a hint: see `clustering/omitted.ts`. */
  uses: readonly (number | null)[];
}

/** Steps in one lane run in order, and lanes take turns. The engine answers every step exactly once. */
export type StepRequest = { id: number; lane: number } & (
  | { kind: 'put'; output: number; tensor: WireTensor }
  | RunFields
  | { kind: 'read'; input: number }
  | { kind: 'reserve'; output: number; dtype: Dtype; shape: Shape }
  | { kind: 'fill'; input: number; offset: number; source: WireTensor | Extent }
  | { kind: 'call'; model: number; inputs: readonly number[]; outputs: readonly number[]; isTraced: boolean }
  | { kind: 'compile'; model: number }
  /** These two fail with the reason KERNEL_MISSING if the engine's GPU cannot run the graph or the model. */
  | { kind: 'vetGraph'; graph: number }
  | { kind: 'vetModel'; model: number }
  /** Infers a model's outputs. A model with no inputs is also run, if its one output has no more elements than `upTo`. */
  | { kind: 'inspect'; model: WireTensor; upTo: number }
);

/** Runs in one lane with consecutive ids. Most steps are such, and numbers cost far less than fields to write and read. */
export interface Runs {
  kind: 'runs';
  id: number;
  lane: number;
  /** For each: its graph, how many inputs and outputs it has, their ids, and the outputs' `uses`. */
  numbers: (number | null)[];
}

export function unpackRuns({ id, lane, numbers }: Runs): StepRequest[] {
  const requests: StepRequest[] = [];
  let next = 0;
  const take = (count: number) => numbers.slice(next, (next += count)) as number[];
  while (next < numbers.length) {
    const [graph, inputCount, outputCount] = [numbers[next++]!, numbers[next++]!, numbers[next++]!];
    const [inputs, outputs, uses] = [take(inputCount), take(outputCount), take(outputCount)];
    requests.push({ kind: 'run', id: id + requests.length, lane, graph, inputs, outputs, uses });
  }
  return requests;
}

export type Request =
  | Exclude<StepRequest, { kind: 'run' }>
  | Runs
  /** Numbers a graph for the steps that follow. Those before it keep the graph that the number stood for then. */
  | { kind: 'graph'; number: number; text: string }
  /** The same for a model, whose number stands for it until it is dropped. */
  | { kind: 'model'; number: number; bytes: WireTensor; weightBytes: number; precautions: Precautions }
  /** How the steps that follow are to be run. */
  | { kind: 'mode'; clustering: Clustering | undefined; isTimed: boolean }
  /** The answer to `wantsBytes`, which takes effect in the middle of a step. */
  | { kind: 'room'; refusal: ErrorBody | undefined }
  | { kind: 'drop'; model: number }
  | { kind: 'threads'; count: number }
  | { kind: 'free'; tensors: number[] }
  /** These three take effect on arrival, and keep the replicas of shared values, whose ids are negative. */
  | { kind: 'store'; output: number; tensor: WireTensor }
  | { kind: 'patch'; target: number; tensor: WireTensor; rows: readonly number[] | undefined }
  | { kind: 'alias'; input: number; output: number }
  /** Drops the lane's queued steps, and lets the lane run again after a failure. */
  | { kind: 'cancel'; lane: number; spareReads: boolean };

/** In microseconds, by `clock.ts`. */
export interface Timing {
  start: number;
  end: number;
  /** How much of that went into compiling. */
  compiling: number;
  /** The first step of a cluster has the time of all of it, and the others have none. If it failed, they run alone. */
  cluster?: { ops: string[]; folded: number; omitted: number; isNew: boolean } | 'failed';
}

/** A reply with nothing but an id is for a step that was dropped. */
export interface Reply {
  id: number;
  /** Not an answer: it tells which step a silence is for, when that need not be the oldest. */
  starting?: true;
  /** Not an answer either: what the engine now holds on its GPU. */
  gpuBytes?: number;
  /** Nor is this: the engine waits to hear whether the step may make so many. With 0, it waits only to be heard. */
  wantsBytes?: number;
  outputs?: TensorFacts[];
  /** How many steps after this one, by id, have the very same answer. */
  repeats?: number;
  tensor?: WireTensor;
  inferred?: Inferred[];
  error?: ErrorBody;
  timing?: Timing;
}

/** The id of the reply with which an engine says that it has started. */
export const greeting = 0;
