/**
 * The only code that touches ONNX Runtime. It calls the package's native binding, and not its public wrapper, which
 * puts a turn of the event loop and three promises around every run and so triples the cost of a small op. That
 * binding is not a promised interface, so `package.json` pins the exact version.
 */
import { env, type InferenceSession } from 'onnxruntime-node';
import { binding, initOrt, type Binding } from 'onnxruntime-node/dist/binding.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { translateError } from './runtime-errors.js';
import type { Inferred } from './wire.js';

type Feeds = Parameters<Binding.InferenceSession['run']>[0];

// Its warnings can quote a caller's data, and its errors are thrown as well.
env.logLevel = 'fatal';
const fatalOnly = 4;
const runOptions = { logSeverityLevel: fatalOnly } as const;

const opOptions: InferenceSession.SessionOptions = {
  // An arena keeps its peak for as long as its kernel stays in the cache.
  enableCpuMemArena: false,
  enableMemPattern: false,
  // Constant folding would run the very op whose size is still being checked.
  graphOptimizationLevel: 'disabled',
  // Each kernel has its own threads, and spinning ones take the cores from the next kernel.
  extra: { session: { intra_op: { allow_spinning: '0' } } },
};

export function functionOptions(skippedFusions: readonly string[]): InferenceSession.SessionOptions {
  return {
    graphOptimizationLevel: 'all',
    extra: {
      // Threads stay awake from node to node, and sleep as soon as the run ends.
      session: { force_spinning_stop: '1' },
      optimization: { disable_specified_optimizers: skippedFusions.join(';') },
    },
  };
}

export class CompiledModel {
  readonly #inputNames: string[];
  readonly #outputNames: string[];
  readonly #fetches: Record<string, null>;

  private constructor(private readonly session: Binding.InferenceSession) {
    this.#inputNames = session.inputMetadata.map(({ name }) => name);
    this.#outputNames = session.outputMetadata.map(({ name }) => name);
    this.#fetches = Object.fromEntries(this.#outputNames.map((name) => [name, null]));
  }

  static async load(model: Uint8Array, threads: number, options = opOptions): Promise<CompiledModel> {
    initOrt();
    const session = new binding.InferenceSession();
    try {
      await session.loadModel(model.buffer as ArrayBuffer, model.byteOffset, model.byteLength, {
        ...options,
        intraOpNumThreads: threads,
        logSeverityLevel: fatalOnly,
      });
    } catch (error) {
      throw translateError(error);
    }
    return new CompiledModel(session);
  }

  get inferred(): Inferred[] {
    return this.session.outputMetadata.map(({ isTensor, type, shape, symbolicDimensions }) => ({
      elementType: isTensor ? type : 0,
      sizes: isTensor ? shape.map((size, axis) => (size < 0 ? symbolicDimensions[axis] || null : size)) : [],
    }));
  }

  run(inputs: readonly HostTensor[]): HostTensor[] {
    const feeds: Record<string, unknown> = {};
    for (const [position, { dtype, shape, data }] of inputs.entries()) {
      feeds[this.#inputNames[position]!] = { type: dtype, dims: shape, data, location: 'cpu' };
    }
    let results: Feeds;
    try {
      results = this.session.run(feeds as Feeds, this.#fetches, runOptions);
    } catch (error) {
      throw translateError(error);
    }
    return this.#outputNames.map((name) => {
      const { type, dims, data } = results[name]!;
      return { dtype: type, shape: dims, data } as HostTensor;
    });
  }

  dispose(): void {
    this.session.dispose();
  }
}
