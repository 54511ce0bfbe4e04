/** The server's end of one engine: it batches steps into the pipe, and watches over the process. */
import { EventEmitter } from 'node:events';
import { serialize } from 'node:v8';
import type { Logger } from 'pino';
import { largeBytes } from '../../protocol/discard.js';
import { EagerError, type ErrorCode } from '../../protocol/errors.js';
import { tensorFromWire, type MessageWriter } from '../engine/pipe.js';
import type { EngineSettings } from '../engine/programs.js';
import * as wire from '../engine/wire.js';
import type { Graph } from '../ops/graph.js';
import { Vigil } from '../vigil.js';
import type { DeviceStep, TensorId } from './device.js';
import { EngineChild } from './engine-child.js';
import { asTensor, LoadedModels } from './loaded-models.js';
import { residentBytes } from './machine-memory.js';
import { MemoryWatch } from './memory-watch.js';
import { Replicas } from './replicas.js';
import { RunWriter } from './run-writer.js';

export interface EngineOptions extends EngineSettings {
  opTimeoutSeconds: number;
  log: Logger;
}

/**
 * A long list is sent in parts, so that the engine starts on it while the server is still accepting the rest. Parts end
 * between commands where they can, and never by the clock, because a cluster ends with its part.
 */
const batchSize = { usual: 128, most: 4096 };
/** How many graphs an engine knows by number, and how long their texts may be together. */
const mostGraphs = { count: 1024, length: 2 ** 22 };
/** Under a shorter limit, compiling or running a cluster could be taken for one slow op. */
const leastTimeoutForClusters = 1;
/** Small frees wait this long for a step to travel with, so that they don't wake the engine by themselves. */
const freeDelayMilliseconds = 20;

const graphTexts = new WeakMap<Graph, string>();

/** Equal graphs have equal texts. */
export function textOf(graph: Graph): string {
  let text = graphTexts.get(graph);
  if (text === undefined) graphTexts.set(graph, (text = serialize(graph).toString('base64')));
  return text;
}

export class EngineProcess extends EventEmitter<{ ready: []; idle: []; death: [cause: EagerError] }> {
  ready = false;
  alive = true;
  gpuBytes = 0;
  readonly replicas: Replicas;

  readonly #child: EngineChild;
  readonly #requests: MessageWriter<wire.Request>;
  readonly #models: LoadedModels;
  readonly #steps = new Map<number, DeviceStep>();
  readonly #graphNumbers = new Map<Graph, number>();
  #graphsLength = 0;
  readonly #runs: RunWriter;
  readonly #vigil = new Vigil();
  #stepsInBatch = 0;
  #lastTask: object | undefined;
  #mode: { clustering: wire.Clustering | undefined; isTimed: boolean } = { clustering: undefined, isTimed: false };
  readonly #watchdog: NodeJS.Timeout;
  readonly #memoryWatch: MemoryWatch;
  readonly #freeTimer: NodeJS.Timeout;
  #freed: number[] = [];
  #nextStepId = wire.greeting + 1;
  #flushScheduled = false;
  #lastSign = 0;
  #threads: number | undefined;
  #announced = wire.greeting;

  constructor(private readonly options: EngineOptions) {
    super();
    this.setMaxListeners(0);
    const { threads, tensorBytes, gpu, opTimeoutSeconds, log } = options;
    this.#child = new EngineChild({ threads, tensorBytes, gpu }, log, {
      heard: () => void (this.#lastSign = performance.now()),
      received: (replies, payload) => this.#receive(replies, payload),
      ended: (message) => this.#die(message),
    });
    this.#requests = this.#child.requests;
    this.#runs = new RunWriter(this.#requests);
    this.#requests.beforeFlush = () => this.#endBatch();
    this.replicas = new Replicas(this.#requests, () => this.#flushSoon());
    this.#models = new LoadedModels(this.#requests, () => this.#flushSoon(), gpu?.memoryBytes);

    this.#watchdog = setInterval(() => setImmediate(() => this.#watch()), Math.min(opTimeoutSeconds * 100, 500));
    this.#memoryWatch = new MemoryWatch(
      {
        step: () => this.#running,
        residentBytes: () => residentBytes(this.pid),
        traffic: () => this.#child.traffic,
        swelled: (message) => this.#die(message, 'RESOURCE_EXHAUSTED'),
      },
      tensorBytes,
    );
    this.#freeTimer = setTimeout(() => this.#flush(), freeDelayMilliseconds);
  }

  get pid(): number | undefined {
    return this.#child.pid;
  }

  get load(): number {
    return this.#steps.size;
  }

  submit(lane: number, step: DeviceStep, clustering: wire.Clustering | undefined): void {
    const { task, isTimed = false } = step;
    if (this.#stepsInBatch >= (task === this.#lastTask ? batchSize.most : batchSize.usual)) this.#flush();
    const id = this.#nextStepId++;
    if (this.#steps.size === 0) {
      this.#lastSign = performance.now();
      this.#memoryWatch.start();
    }
    this.#steps.set(id, step);
    // Frees go first, so that a step can reuse their memory.
    if (this.#requests.size === 0) this.#addFrees();
    this.#useMode(this.options.opTimeoutSeconds < leastTimeoutForClusters ? undefined : clustering, isTimed);
    this.#stepsInBatch++;
    this.#lastTask = task;
    if (step.work.kind === 'run') this.#runs.add(id, lane, this.#numberOf(step.work.graph), step);
    else this.#addStep(id, lane, step);
    this.#flushSoon();
  }

  useThreads(count = this.options.threads): void {
    if (count === (this.#threads ?? this.options.threads)) return;
    this.#threads = count;
    // A compiled model keeps the threads that it was made with.
    this.#models.close();
    this.#requests.add({ kind: 'threads', count });
  }

  cancel(lane: number, spareReads: boolean): void {
    this.#requests.add({ kind: 'cancel', lane, spareReads });
    this.#flushSoon();
  }

  free(id: number, byteLength: number): void {
    if (this.#freed.push(id) === 1) this.#freeTimer.refresh();
    if (byteLength >= largeBytes) this.#flushSoon();
  }

  stop(): void {
    this.#die('The engine was stopped.');
  }

  #useMode(clustering: wire.Clustering | undefined, isTimed: boolean): void {
    if (clustering === this.#mode.clustering && isTimed === this.#mode.isTimed) return;
    this.#mode = { clustering, isTimed };
    this.#requests.add({ kind: 'mode', clustering, isTimed });
  }

  #endBatch(): void {
    this.#runs.finish();
    if (this.#stepsInBatch > 0) this.#vigil.extend();
    this.#stepsInBatch = 0;
    // It would keep its whole list, payload and all, for as long as the engine is idle.
    this.#lastTask = undefined;
  }

  #addStep(id: number, lane: number, { work, inputs, outputs }: DeviceStep): void {
    const requests = this.#requests;
    switch (work.kind) {
      case 'put':
        return requests.addWithTensor(work.value, (tensor) => ({
          kind: 'put',
          id,
          lane,
          output: outputs[0]!.id,
          tensor,
        }));
      case 'call': {
        const model = this.#models.numberOf(work.model);
        const ids = { inputs: inputs.map(idOf), outputs: outputs.map(idOf) };
        return requests.add({ kind: 'call', id, lane, model, ...ids, isTraced: work.model.isTraced });
      }
      case 'read':
        return requests.add({ kind: 'read', id, lane, input: inputs[0]!.id });
      case 'reserve': {
        const [{ id: output, dtype }] = outputs as [TensorId];
        return requests.add({ kind: 'reserve', id, lane, output, dtype, shape: work.shape });
      }
      case 'fill': {
        const { offset, source } = work;
        const fields = { kind: 'fill', id, lane, input: inputs[0]!.id, offset } as const;
        if (!(source instanceof Uint8Array)) return requests.add({ ...fields, source });
        return requests.addWithTensor(asTensor(source), (tensor) => ({ ...fields, source: tensor }));
      }
      case 'compile':
        return requests.add({ kind: 'compile', id, lane, model: this.#models.numberOf(work.model) });
      case 'vet':
        return work.work.kind === 'run'
          ? requests.add({ kind: 'vetGraph', id, lane, graph: this.#numberOf(work.work.graph) })
          : requests.add({ kind: 'vetModel', id, lane, model: this.#models.numberOf(work.work.model) });
      case 'inspect':
        return requests.addWithTensor(asTensor(work.bytes), (model) => ({
          kind: 'inspect',
          id,
          lane,
          model,
          upTo: work.upTo,
        }));
    }
  }

  #numberOf(graph: Graph): number {
    let number = this.#graphNumbers.get(graph);
    if (number !== undefined) return number;
    const text = textOf(graph);
    if (this.#graphNumbers.size >= mostGraphs.count || this.#graphsLength >= mostGraphs.length) {
      this.#graphNumbers.clear();
      this.#graphsLength = 0;
    }
    this.#graphsLength += text.length;
    this.#graphNumbers.set(graph, (number = this.#graphNumbers.size));
    this.#requests.add({ kind: 'graph', number, text });
    // Many large graphs in one message could pass the longest string that V8 holds.
    if (text.length >= largeBytes) this.#requests.flush();
    return number;
  }

  #addFrees(): void {
    if (this.#freed.length === 0) return;
    this.#requests.add({ kind: 'free', tensors: this.#freed });
    this.#freed = [];
  }

  #flushSoon(): void {
    if (this.#flushScheduled) return;
    this.#flushScheduled = true;
    setImmediate(() => {
      this.#flushScheduled = false;
      this.#flush();
    });
  }

  #flush(): void {
    if (!this.alive) return;
    this.#addFrees();
    this.#requests.flush();
  }

  #receive(replies: wire.Reply[], payload: Buffer): void {
    for (const {
      id,
      starting,
      gpuBytes,
      wantsBytes,
      outputs,
      tensor,
      inferred,
      error,
      timing,
      repeats = 0,
    } of replies) {
      if (!this.alive) return;
      if (starting) {
        this.#announced = id;
        continue;
      }
      if (gpuBytes !== undefined) {
        this.gpuBytes = gpuBytes;
        continue;
      }
      if (wantsBytes !== undefined) {
        this.#grant(this.#steps.get(id), wantsBytes);
        continue;
      }
      if (id === wire.greeting) {
        this.ready = true;
        this.emit('ready');
        continue;
      }
      const value = tensor && tensorFromWire(tensor, payload);
      const outcome = { outputs, inferred, timing, value, error: error && EagerError.fromBody(error) };
      for (let each = id; each <= id + repeats && this.alive; each++) {
        const step = this.#steps.get(each)!;
        this.#steps.delete(each);
        step.finish(outcome);
      }
    }
    if (this.#steps.size === 0) this.emit('idle');
  }

  /** Every earlier output has been counted by now, and the room is kept from other engines until the step has finished. */
  #grant(step: DeviceStep | undefined, bytes: number): void {
    const quota = bytes > 0 ? step?.quota : undefined;
    const refusal = quota?.refusal(bytes);
    if (quota && !refusal) quota.add((step!.reservedBytes = bytes));
    // The answer has a message to itself.
    this.#flush();
    this.#requests.add({ kind: 'room', refusal: refusal?.toBody() });
    this.#requests.flush();
  }

  get #running(): DeviceStep | undefined {
    return this.#steps.get(this.#announced) ?? this.#steps.values().next().value;
  }

  /** An engine reports before and after every slow step, so a long silence is one step that is still running. */
  #watch(): void {
    const { opTimeoutSeconds } = this.options;
    if (!this.ready || this.#steps.size === 0 || performance.now() - this.#lastSign < opTimeoutSeconds * 1000) return;
    this.#die(
      `An op ran past the limit of ${opTimeoutSeconds} s (--op-timeout), so its engine was stopped.`,
      'DEADLINE_EXCEEDED',
    );
  }

  /** `blame` is the code for the step that is running, if it is the cause. */
  #die(message: string, blame?: ErrorCode): void {
    if (!this.alive) return;
    this.alive = false;
    this.replicas.close();
    this.#models.close();
    clearInterval(this.#watchdog);
    clearTimeout(this.#freeTimer);
    this.#child.kill();
    this.#endBatch();

    const error = new EagerError('UNAVAILABLE', message, { reason: 'ENGINE_DIED' });
    const steps = [...this.#steps.values()];
    const culprit = blame && this.#running;
    this.#steps.clear();
    this.emit('death', error);
    // The others did nothing wrong, and may be tried again.
    culprit?.finish({ error: new EagerError(blame!, message, { reason: 'ENGINE_DIED' }) });
    for (const step of steps) if (step !== culprit) step.finish({ error });
  }
}

function idOf({ id }: { id: number }): number {
  return id;
}
