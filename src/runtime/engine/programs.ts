/** Runs graphs, through a bounded cache of their compiled kernels. */
import { deserialize } from 'node:v8';
import { LRUCache } from 'lru-cache';
import { storage, type FixedDtype } from '../../protocol/dtypes.js';
import { maximumRank } from '../../protocol/limits.js';
import { elementCount, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { then, type Eventually } from '../eventually.js';
import { einsumShape } from '../ops/einsum.js';
import type { Graph } from '../ops/graph.js';
import { guard, guardAttributes } from '../ops/guards.js';
import { lower } from '../ops/lowering/lower.js';
import { mend } from '../ops/mend.js';
import { racesOnThreads, reshaping } from '../ops/traits.js';
import { kernelBytes, quickMilliseconds, threadedElements } from './costs.js';
import type { Allowance } from './allowance.js';
import { guardGpu, hasNothingToRead, lowerFor, mendForGpu, vetGraph } from './gpu-ops.js';
import { countOf, reshaped, sizeOf } from './gpu-tensor.js';
import type { Gpu } from './gpu.js';
import { encodeModel } from './model.js';
import { CompiledModel } from './onnxruntime.js';
import { checkMemory, checkSize } from './output-limits.js';
import { elementBytes, OutputSizer } from './output-size.js';
import type { GpuSettings } from './wire.js';

export interface EngineSettings {
  threads: number;
  tensorBytes: number;
  gpu?: GpuSettings;
}

/** From this many elements on, an op that changes only the shape shares its input's bytes. */
const viewElements = 2 ** 14;

/** The caches count in bytes, roughly. */
const cacheBytes = 96 * 2 ** 20;
const programBytes = 8 * 1024;

export interface Program {
  readonly number: number;
  readonly textLength: number;
  readonly graph: Graph;
  readonly lowered: Graph;
  readonly sizer: OutputSizer;
}

/** A graph as the server sent it. */
export interface Source {
  readonly text: string;
  program?: Program | undefined;
}

interface Kernel {
  readonly model: CompiledModel;
  /** The last run's count of elements if it was quick, and otherwise -1. */
  quickUpTo: number;
}

export class Programs {
  readonly #programs = new LRUCache<string, Program>({
    maxSize: cacheBytes / 4,
    sizeCalculation: (program) => Math.min(programBytes + program.textLength, cacheBytes / 4),
  });
  readonly #kernels = new LRUCache<string, Kernel>({ maxSize: cacheBytes, dispose: ({ model }) => model.dispose() });
  #programCount = 0;

  /** `beforeSlowWork` is called ahead of anything that may take long or kill the process. */
  constructor(
    private readonly settings: EngineSettings,
    private readonly gpu: Gpu | undefined,
    private readonly beforeSlowWork: () => void,
  ) {}

  /** Finds only one that has been prepared, and so never fails. */
  find(source: Source): Program | undefined {
    return (source.program ??= this.#programs.get(source.text));
  }

  prepare(source: Source): Program {
    return this.find(source) ?? this.#prepare(source.text);
  }

  /** With no allowance, the outputs have been counted already. */
  run(program: Program, given: readonly HostTensor[], allowance?: Allowance): Eventually<HostTensor[]> {
    const node = program.graph.nodes[0]!;
    // Tensors are immutable, so this needs no copy.
    if (node.op === 'Identity') return [...given];
    const inputs = mend(node, this.gpu ? mendForGpu(node, given) : given);
    let next = 0;
    const operands = node.inputs.map((input) => (input ? inputs[next++] : undefined));
    guard(node, operands);
    if (this.gpu) guardGpu(node, operands);

    if (node.op === 'Einsum' && inputs.some((input) => countOf(input) === 0))
      return this.#emptyEinsum(program, inputs, allowance);
    const [first] = inputs;
    if (!reshaping.has(node.op) || countOf(first!) < viewElements) return this.#compute(program, inputs, allowance);
    return then(program.sizer.infer(inputs), ([shape]) => {
      // Whatever inference could not work out, the kernel will compute or refuse.
      const isView = shape!.length <= maximumRank && elementCount(shape!) === countOf(first!);
      return isView ? [reshaped(first!, shape!)] : this.#compute(program, inputs, allowance);
    });
  }

  vet(source: Source): Promise<void> {
    const { graph, lowered } = this.prepare(source);
    return vetGraph(this.gpu!, graph, lowered);
  }

  #compute(
    program: Program,
    inputs: readonly HostTensor[],
    allowance: Allowance | undefined,
  ): Eventually<HostTensor[]> {
    return then(program.sizer.predict(inputs), (shapes) => {
      const room = this.#checkRoom(program.graph, shapes, inputs, allowance);
      let elements = 0;
      for (const input of inputs) elements += countOf(input);
      for (const shape of shapes) elements += elementCount(shape);
      const ready = room
        ? room.then(() => this.#kernelFor(program, inputs, elements))
        : this.#kernelFor(program, inputs, elements);
      return then(ready, (kernel) => this.#execute(kernel, inputs, elements));
    });
  }

  /** The kernel may divide by zero, and every sum is zero anyway. Inference checks the equation. */
  async #emptyEinsum(
    { graph, sizer }: Program,
    inputs: readonly HostTensor[],
    allowance: Allowance | undefined,
  ): Promise<HostTensor[]> {
    await sizer.infer(inputs);
    const shapes = inputs.map((input) => input.shape);
    const shape = einsumShape(graph.nodes[0]!.attributes.equation as string, shapes) as Shape;
    const dtype = graph.outputs[0]!.dtype as FixedDtype;
    await this.#checkRoom(graph, [shape], inputs, allowance);
    return [{ dtype, shape, data: new storage[dtype](elementCount(shape)) }];
  }

  #prepare(text: string): Program {
    const graph = deserialize(Buffer.from(text, 'base64')) as Graph;
    graph.nodes.forEach(guardAttributes);
    const lowered = this.gpu ? lowerFor(this.gpu, graph) : lower(graph);
    const sizer = new OutputSizer(graph, lowered);
    const program = { number: this.#programCount++, textLength: text.length, graph, lowered, sizer };
    this.#programs.set(text, program);
    return program;
  }

  #checkRoom(
    { outputs }: Graph,
    shapes: readonly Shape[],
    inputs: readonly HostTensor[],
    allowance: Allowance | undefined,
  ): Eventually<void> {
    let total = 0;
    for (const [position, shape] of shapes.entries()) {
      const { dtype } = outputs[position]!;
      const byteLength = elementCount(shape) * elementBytes(dtype, inputs);
      checkSize(dtype, shape, byteLength, this.settings.tensorBytes);
      total += byteLength;
    }
    checkMemory(total);
    this.gpu?.checkRoom(inputs, total);
    return allowance?.reserve(total);
  }

  /**
   * A kernel declares its inputs' ranks, because without them a wrong rank can crash ONNX Runtime. It declares a list
   * of sizes in full, because ONNX's inference takes one of unknown length for an empty one.
   */
  #kernelFor(program: Program, inputs: readonly HostTensor[], elements: number): Eventually<Kernel> {
    const { op } = program.graph.nodes[0]!;
    const isThreaded = elements >= threadedElements(op) && !this.gpu && !racesOnThreads(op);
    const threads = isThreaded ? this.settings.threads : 1;
    const gpu = this.#gpuFor(program, inputs);
    let key = `${program.number} ${gpu ? 'gpu' : threads}`;
    for (const [position, input] of inputs.entries()) {
      key += program.sizer.holdsSizes(input, position) ? ` [${input.shape.join()}]` : ` ${input.shape.length}`;
    }
    return this.#kernels.get(key) ?? this.#compile(key, program, inputs, threads, gpu);
  }

  #gpuFor({ graph, sizer }: Program, inputs: readonly HostTensor[]): Gpu | undefined {
    if (!this.gpu) return undefined;
    const data = inputs.filter((input, position) => !sizer.holdsSizes(input, position));
    return hasNothingToRead(graph.nodes[0]!, data) ? undefined : this.gpu;
  }

  async #compile(
    key: string,
    program: Program,
    inputs: readonly HostTensor[],
    threads: number,
    gpu: Gpu | undefined,
  ): Promise<Kernel> {
    this.beforeSlowWork();
    if (gpu) await vetGraph(gpu, program.graph, program.lowered);
    const declared = inputs.map((input, position) =>
      program.sizer.holdsSizes(input, position) ? input.shape : input.shape.map(() => null),
    );
    const bytes = encodeModel(program.lowered, declared);
    const model = await (gpu?.load(bytes, program.graph.outputs) ?? CompiledModel.load(bytes, threads));
    const kernel = { model, quickUpTo: -1 };
    const size = kernelBytes(this.gpu, threads) + program.textLength;
    this.#kernels.set(key, kernel, { size: Math.min(size, cacheBytes / 8) });
    return kernel;
  }

  #execute(kernel: Kernel, inputs: readonly HostTensor[], elements: number): HostTensor[] {
    if (elements > kernel.quickUpTo) this.beforeSlowWork();
    const start = performance.now();
    const outputs = kernel.model.run(inputs);
    kernel.quickUpTo = performance.now() - start < quickMilliseconds ? elements : -1;
    // Some sizes depend on the data, and can be checked only now.
    for (const output of outputs) checkSize(output.dtype, output.shape, sizeOf(output), this.settings.tensorBytes);
    this.gpu?.checkRoom([...inputs, ...outputs]);
    return outputs;
  }
}
