/** Whole models in an engine. The server decides which of them it keeps. */
import { dtypeOfOnnxNumber } from '../../protocol/dtypes.js';
import { exhausted, type EagerError } from '../../protocol/errors.js';
import { isConcrete } from '../../protocol/ports.js';
import { elementCount, type HostTensor } from '../../protocol/tensor.js';
import { guardStrings } from '../ops/guards.js';
import { decodeGuarded, guardCall, type GuardedNode } from '../ops/partial-guards.js';
import type { Allowance } from './allowance.js';
import { callSizer } from './call-size.js';
import { kernelMissing } from './gpu-ops.js';
import { plan } from './gpu-plan.js';
import { sizeOf } from './gpu-tensor.js';
import type { Gpu, Loading } from './gpu.js';
import { CompiledModel, functionOptions } from './onnxruntime.js';
import { checkSize } from './output-limits.js';
import type { EngineSettings } from './programs.js';
import type { Inferred, Precautions } from './wire.js';

/** Compiled at its first use. It lasts until the server has dropped it and no queued step needs it. */
export class ResidentModel {
  #source: Uint8Array | CompiledModel;
  #users = 1;
  #guarded: GuardedNode[] | undefined;
  #sizer: ((inputs: readonly HostTensor[]) => number) | undefined;

  constructor(
    bytes: Uint8Array,
    private readonly weightBytes: number,
    private readonly settings: EngineSettings,
    private readonly precautions: Precautions,
    private readonly gpu: Gpu | undefined,
  ) {
    this.#source = bytes;
  }

  async compile(): Promise<CompiledModel> {
    if (this.#source instanceof CompiledModel) return this.#source;
    const { serial, skippedFusions } = this.precautions;
    const threads = serial ? 1 : this.settings.threads;
    const options = functionOptions(skippedFusions);
    this.#source = this.gpu
      ? await this.#loadOn(this.gpu, this.#source, { threads, options })
      : await CompiledModel.load(this.#source, threads, options);
    return this.#source;
  }

  async call(inputs: readonly HostTensor[], allowance: Allowance | undefined): Promise<HostTensor[]> {
    guardStrings(inputs);
    guardCall((this.#guarded ??= decodeGuarded(this.precautions.guards)), inputs);
    const model = await this.compile();
    this.gpu?.checkRoom(inputs);
    const room = allowance?.reserve((this.#sizer ??= callSizer(model))(inputs));
    if (room) await room;
    const outputs = model.run(inputs);
    for (const output of outputs) checkSize(output.dtype, output.shape, sizeOf(output), this.settings.tensorBytes);
    this.gpu?.checkRoom([...inputs, ...outputs]);
    return outputs;
  }

  claim(): this {
    this.#users++;
    return this;
  }

  release(): void {
    if (--this.#users > 0 || !(this.#source instanceof CompiledModel)) return;
    this.#source.dispose();
    if (this.gpu) this.gpu.bytes -= this.weightBytes;
  }

  async #loadOn(gpu: Gpu, source: Uint8Array, loading: Loading): Promise<CompiledModel> {
    const refuse = ({ code, message }: EagerError): never => {
      if (code === 'RESOURCE_EXHAUSTED') throw exhausted(message);
      throw kernelMissing(gpu, `cannot load the function. ${message}`);
    };
    const { bytes, outputs, cpuNodes, usesGpu } = await plan(gpu, source).catch(refuse);
    if (!usesGpu) throw kernelMissing(gpu, "can run none of the function's operators.");
    gpu.checkRoom([], this.weightBytes);
    const model = await gpu.load(bytes, outputs, { ...loading, cpuNodes }).catch(refuse);
    gpu.bytes += this.weightBytes;
    return model;
  }
}

/** Infers a model's outputs, and also runs it if its first has no more elements than `upTo`. */
export async function inspect(bytes: Uint8Array, upTo: number): Promise<{ inferred: Inferred[]; value?: HostTensor }> {
  const model = await CompiledModel.load(bytes, 1);
  try {
    const { inferred } = model;
    const { elementType, sizes } = inferred[0]!;
    const isSmall = isConcrete(sizes) && elementCount(sizes) <= upTo && dtypeOfOnnxNumber(elementType);
    const value = upTo > 0 && isSmall ? model.run([])[0] : undefined;
    // With no sizes the rank may have been unknown, and the value is not small after all.
    return { inferred, value: value && value.data.length <= upTo ? value : undefined };
  } finally {
    model.dispose();
  }
}
