/** Whole models in an engine. The server decides which of them it keeps. */
import { dtypeOfOnnxNumber } from '../../protocol/dtypes.js';
import { isConcrete } from '../../protocol/ports.js';
import { byteLengthOf, elementCount, type HostTensor } from '../../protocol/tensor.js';
import { guardStrings } from '../ops/guards.js';
import { CompiledModel, functionOptions } from './onnxruntime.js';
import { checkSize } from './output-size.js';
import type { EngineSettings } from './programs.js';
import type { Inferred, Precautions } from './wire.js';

/** Compiled at its first use. It lasts until the server has dropped it and no queued step needs it. */
export class ResidentModel {
  #source: Uint8Array | CompiledModel;
  #users = 1;

  constructor(
    bytes: Uint8Array,
    private readonly settings: EngineSettings,
    private readonly precautions: Precautions,
  ) {
    this.#source = bytes;
  }

  async compile(): Promise<CompiledModel> {
    if (this.#source instanceof CompiledModel) return this.#source;
    const { serial, skippedFusions } = this.precautions;
    const threads = serial ? 1 : this.settings.threads;
    return (this.#source = await CompiledModel.load(this.#source, threads, functionOptions(skippedFusions)));
  }

  async call(inputs: readonly HostTensor[]): Promise<HostTensor[]> {
    guardStrings(inputs);
    const outputs = (await this.compile()).run(inputs);
    for (const output of outputs)
      checkSize(output.dtype, output.shape, byteLengthOf(output), this.settings.tensorBytes);
    return outputs;
  }

  claim(): this {
    this.#users++;
    return this;
  }

  release(): void {
    if (--this.#users === 0 && this.#source instanceof CompiledModel) this.#source.dispose();
  }
}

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
