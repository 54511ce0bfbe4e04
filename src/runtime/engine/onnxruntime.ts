/**
 * The only code that touches ONNX Runtime. It calls the package's native binding, and not its public wrapper, which
 * puts a turn of the event loop and three promises around every run and so triples the cost of a small op. That
 * binding is not a promised interface, so `package.json` pins the exact version.
 */
import assert from 'node:assert';
import { env, type InferenceSession, type Tensor } from 'onnxruntime-node';
import { binding, initOrt, type Binding } from 'onnxruntime-node/dist/binding.js';
import { largeBytes } from '../../protocol/discard.js';
import type { FixedDtype } from '../../protocol/dtypes.js';
import type { HostTensor, Shape } from '../../protocol/tensor.js';
import { GpuTensor, totalSize } from './gpu-tensor.js';
import { translateError } from './runtime-errors.js';
import type { Inferred, Provider } from './wire.js';

export type Options = InferenceSession.SessionOptions;
type Feeds = Parameters<Binding.InferenceSession['run']>[0];

// Its warnings can quote a caller's data, and its errors are thrown as well.
env.logLevel = 'fatal';
const fatalOnly = 4;
const runOptions = { logSeverityLevel: fatalOnly } as const;

const opOptions: Options = {
  // An arena keeps its peak for as long as its kernel stays in the cache.
  enableCpuMemArena: false,
  enableMemPattern: false,
  // Constant folding would run the very op whose size is still being checked.
  graphOptimizationLevel: 'disabled',
  // Each kernel has its own threads, and spinning ones take the cores from the next kernel.
  extra: { session: { intra_op: { allow_spinning: '0' } } },
};

/** Threads spin from node to node, and stop with the run, so that they leave the cores to the server and the caller. */
const spinningWithinRuns = { intra_op: { allow_spinning: '1' }, force_spinning_stop: '1' };

/** With no optimiser, a cluster runs the very kernels that its ops would, and every one of them. */
export const clusterOptions: Options = { ...opOptions, extra: { session: spinningWithinRuns } };

export function functionOptions(skippedFusions: readonly string[]): Options {
  return {
    graphOptimizationLevel: 'all',
    extra: {
      // Threads start each run asleep. With work in small blocks, one that wakes late holds up no node.
      session: { intra_op: { allow_spinning: '0' }, dynamic_block_base: '4' },
      optimization: { disable_specified_optimizers: skippedFusions.join(';') },
    },
  };
}

export interface NativeBuffer {
  readonly native: unknown;
  readonly dispose: () => void;
}

/** The GPU that a model is loaded for. */
export interface Target {
  readonly provider: Provider;
  readonly index: number;
  /** The names of nodes that WebGPU must leave to the CPU. */
  readonly cpuNodes: string[];
  /** The names of the outputs that stay on the GPU. */
  readonly kept: readonly string[];
  adopt(dtype: FixedDtype, shape: Shape, buffer: NativeBuffer): HostTensor;
}

/** Only for a process that sees no caller's data. It must come before the first model is loaded. */
export function logErrors(): void {
  env.logLevel = 'error';
}

/** An op fails to load unless all of it runs on the GPU. */
function optionsOn({ provider, index, cpuNodes, kept }: Target, options: Options): Options {
  const webgpu = {
    name: 'webgpu',
    ...(cpuNodes.length > 0 && { forceCpuNodeNames: cpuNodes }),
    // Sessions share an engine, so an index that is out of range must not reach another's buffer.
    enableRobustness: true,
    // The default keeps freed buffers, up to gigabytes of them.
    storageBufferCacheMode: 'lazyRelease',
  };
  return {
    ...options,
    executionProviders: [provider === 'cuda' ? { name: 'cuda', deviceId: index } : webgpu],
    // A fusion would give those nodes other names, and so bring them back to the GPU.
    ...(cpuNodes.length > 0 && { graphOptimizationLevel: 'disabled' }),
    ...(options === opOptions && { extra: { session: { disable_cpu_ep_fallback: '1' } } }),
    ...(kept.length > 0 && { preferredOutputLocation: Object.fromEntries(kept.map((name) => [name, 'gpu-buffer'])) }),
  };
}

/** We keep float16 as its bits. The runtime gives a `Float16Array` where there is one, which is from Node 24 on. */
function hostTensorOf({ type, dims, data }: Tensor): HostTensor {
  if (type !== 'float16') return { dtype: type, shape: dims, data } as HostTensor;
  const { buffer, byteOffset, length } = data as Uint16Array<ArrayBuffer>;
  return { dtype: type, shape: dims, data: new Uint16Array(buffer, byteOffset, length) };
}

/** No input has this dtype and rank. */
const misfit = { type: 'uint16', dims: new Array<number>(40).fill(0), data: new Uint16Array(0), location: 'cpu' };

export class CompiledModel {
  /** All the time that this process has spent on compiling. */
  static loadingMilliseconds = 0;

  readonly #inputNames: string[];
  readonly #outputNames: string[];
  readonly #fetches: Record<string, null>;
  /** Its owner, and each output on the GPU, which is freed through the session that made it. */
  #references = 1;

  private constructor(
    private readonly session: Binding.InferenceSession,
    private readonly target: Target | undefined,
  ) {
    this.#inputNames = session.inputMetadata.map(({ name }) => name);
    this.#outputNames = session.outputMetadata.map(({ name }) => name);
    this.#fetches = Object.fromEntries(this.#outputNames.map((name) => [name, null]));
  }

  static async load(model: Uint8Array, threads: number, options = opOptions, target?: Target): Promise<CompiledModel> {
    initOrt();
    const session = new binding.InferenceSession();
    const start = performance.now();
    try {
      await session.loadModel(model.buffer as ArrayBuffer, model.byteOffset, model.byteLength, {
        ...(target ? optionsOn(target, options) : options),
        intraOpNumThreads: threads,
        logSeverityLevel: fatalOnly,
      });
    } catch (error) {
      throw translateError(error);
    } finally {
      CompiledModel.loadingMilliseconds += performance.now() - start;
    }
    return new CompiledModel(session, target);
  }

  get inferred(): Inferred[] {
    return this.session.outputMetadata.map(({ isTensor, type, shape, symbolicDimensions }) => ({
      elementType: isTensor ? type : 0,
      sizes: isTensor ? shape.map((size, axis) => (size < 0 ? symbolicDimensions[axis] || null : size)) : [],
    }));
  }

  /** For each input, the names of its sizes. One that has none is empty. */
  get inputSymbols(): (readonly string[])[] {
    return this.session.inputMetadata.map(({ isTensor, symbolicDimensions }) => (isTensor ? symbolicDimensions : []));
  }

  run(inputs: readonly HostTensor[]): HostTensor[] {
    const feeds: Record<string, unknown> = {};
    for (const [position, input] of inputs.entries()) {
      const { dtype, shape } = input;
      feeds[this.#inputNames[position]!] =
        // A model on the CPU would take a GPU buffer's handle for its values.
        this.target && input instanceof GpuTensor
          ? { type: dtype, dims: shape, gpuBuffer: input.buffer.native, location: 'gpu-buffer' }
          : { type: dtype, dims: shape, data: input.data, location: 'cpu' };
    }
    let results: Feeds;
    try {
      results = this.session.run(feeds as Feeds, this.#fetches, runOptions);
    } catch (error) {
      throw translateError(error);
    }
    if (this.target?.kept.length) return this.#adoptAll(results, inputs);
    return this.#outputNames.map((name) => hostTensorOf(results[name]!));
  }

  dispose(): void {
    if (--this.#references === 0) this.session.dispose();
  }

  #adoptAll(results: Feeds, inputs: readonly HostTensor[]): HostTensor[] {
    const adopted = new Map(Object.entries(results).map(([name, result]) => [name, this.#adopt(result)]));
    const outputs = this.#outputNames.map((name) => {
      // An input that is also an output comes back as a borrowed pointer to the same buffer.
      const input = inputs[this.#inputNames.indexOf(name)];
      return input instanceof GpuTensor ? input : adopted.get(name)!;
    });
    if (totalSize([...inputs, ...outputs]) >= largeBytes) this.#unbind();
    return outputs;
  }

  #adopt(result: Tensor): HostTensor {
    const { type, dims, location } = result;
    if (location === 'cpu') return hostTensorOf(result);
    this.#references++;
    const dispose = (): void => {
      result.dispose();
      this.dispose();
    };
    return this.target!.adopt(type as FixedDtype, dims, { native: result.gpuBuffer, dispose });
  }

  /** The binding holds on to a run's GPU buffers until the next run begins, so this begins one that is refused. */
  #unbind(): void {
    if (this.#inputNames.length === 0) return;
    const feeds: unknown = Object.fromEntries(this.#inputNames.map((name) => [name, misfit]));
    assert.throws(() => this.session.run(feeds as Feeds, this.#fetches, runOptions));
  }
}
