/** An engine's GPU: it loads models there, moves tensors to and from it, and keeps count of its memory. */
import { largeBytes } from '../../protocol/discard.js';
import { storage, type Dtype, type FixedDtype } from '../../protocol/dtypes.js';
import { exhausted } from '../../protocol/errors.js';
import { elementCount, type FixedData, type HostTensor, type Shape } from '../../protocol/tensor.js';
import type { Value } from '../ops/graph.js';
import { GpuTensor, sizeOf, totalSize, type GpuBuffer } from './gpu-tensor.js';
import { encodeModel } from './model.js';
import { CompiledModel, type NativeBuffer, type Options, type Target } from './onnxruntime.js';
import { gpuDtypes, isKeptOnGpu, type GpuSettings } from './wire.js';

/** The values of a tensor this small are remembered once seen, since guards and size checks may ask for them. */
const rememberedBytes = 256;
/** A run only queues work. Waiting for the GPU after this much output bounds what the queue keeps alive. */
const queuedBytes = 2 ** 28;
/** The provider returns freed buffers when it next runs, which an idle engine makes it do after this long. */
const sweepMilliseconds = 100;

const nothing: HostTensor = { dtype: 'float32', shape: [1], data: new Float32Array(1) };

/** How a function is loaded. An op needs none of it. */
export interface Loading {
  options?: Options;
  threads?: number;
  cpuNodes?: string[];
}

export class Gpu {
  /** What tensors and the weights of functions take on it. */
  bytes = 0;

  /** Models with no nodes, which only move a tensor: the binding has no other way to. */
  readonly #movers = new Map<Dtype, { up: CompiledModel; down: CompiledModel }>();
  readonly #sweeper = setTimeout(() => this.#wait(), sweepMilliseconds).unref();
  #made: GpuBuffer[] = [];
  #queued = 0;

  private constructor(readonly settings: GpuSettings) {}

  static async open(settings: GpuSettings): Promise<Gpu> {
    const gpu = new Gpu(settings);
    for (const dtype of gpuDtypes[settings.provider]) {
      const values = [{ name: 'value', dtype }];
      const model = encodeModel({ inputs: values, nodes: [], outputs: values }, []);
      gpu.#movers.set(dtype, { up: await gpu.load(model, values), down: await gpu.load(model, []) });
    }
    return gpu;
  }

  /** Those of `outputs` that can stay on the GPU do. */
  load(
    model: Uint8Array,
    outputs: readonly Value[],
    { options, threads = 1, cpuNodes = [] }: Loading = {},
  ): Promise<CompiledModel> {
    const { provider, index } = this.settings;
    const kept = outputs.filter(({ dtype }) => gpuDtypes[provider].includes(dtype)).map(({ name }) => name);
    const target: Target = { provider, index, cpuNodes, kept, adopt: (...output) => this.#adopt(...output) };
    return CompiledModel.load(model, threads, options, target);
  }

  /** Moves a tensor to the GPU, if it is one that can stay there. */
  hold(tensor: HostTensor): HostTensor {
    if (!this.keeps(tensor)) return tensor;
    return this.#movers.get(tensor.dtype)!.up.run([tensor])[0]!;
  }

  keeps(tensor: HostTensor): boolean {
    return isKeptOnGpu(this.settings.provider, tensor.dtype, sizeOf(tensor));
  }

  /** For a run, whose tensors in host memory have a copy on the GPU while it lasts. */
  checkRoom(tensors: readonly HostTensor[], moreBytes = 0): void {
    const { memoryBytes } = this.settings;
    const needed = this.bytes + totalSize(tensors.filter((tensor) => !(tensor instanceof GpuTensor))) + moreBytes;
    if (needed <= memoryBytes) return;
    throw exhausted(`The GPU would hold ${needed} bytes. The limit is ${memoryBytes} (--gpu-memory).`);
  }

  /** Frees the tensors that were made since the last call, and that nothing has claimed. */
  tidy(): void {
    if (this.#queued >= queuedBytes) this.#wait();
    for (const buffer of this.#made.splice(0)) buffer.release();
  }

  #adopt(dtype: FixedDtype, shape: Shape, { native, dispose }: NativeBuffer): HostTensor {
    let references = 1;
    let remembered: FixedData | undefined;
    const buffer: GpuBuffer = {
      native,
      read: (view) => {
        const data = remembered ?? (this.#movers.get(dtype)!.down.run([view])[0]!.data as FixedData);
        if (byteLength <= rememberedBytes) remembered = data;
        return data;
      },
      claim: () => void references++,
      release: () => {
        if (--references > 0) return;
        dispose();
        this.bytes -= byteLength;
        if (byteLength >= largeBytes) this.#sweeper.refresh();
      },
    };
    const tensor = new GpuTensor(dtype, shape, buffer);
    const { byteLength } = tensor;
    this.bytes += byteLength;
    this.#queued += byteLength;
    this.#made.push(buffer);
    return elementCount(shape) > 0 ? tensor : emptyTensor(dtype, shape);
  }

  /** The GPU works in order, so a value that comes back has waited for all before it. */
  #wait(): void {
    if (this.#movers.size === 0) return;
    const made = this.#made;
    this.#made = [];
    void this.hold(nothing).data;
    this.#queued = 0;
    this.tidy();
    this.#made = made;
  }
}

function emptyTensor(dtype: FixedDtype, shape: Shape): HostTensor {
  return { dtype, shape, data: new storage[dtype](0) };
}
