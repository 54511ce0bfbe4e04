/** An engine's queue of steps. It knows tensors by id, and nothing of names or sessions. */
import { setImmediate } from 'node:timers/promises';
import Denque from 'denque';
import { publicError } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { fill, zeros } from './filling.js';
import { GpuTensor, sizeOf } from './gpu-tensor.js';
import type { Gpu } from './gpu.js';
import { inspect, ResidentModel } from './models.js';
import { tensorFromWire, type MessageWriter, type WireTensor } from './pipe.js';
import { Programs, type EngineSettings } from './programs.js';
import { TensorStore } from './store.js';
import { greeting, type Reply, type Request, type StepRequest } from './wire.js';

/** How long the engine works before it reports progress and looks for frees and cancellations. */
const sliceMilliseconds = 1;

/** How long it stays awake after its last step. Waking a sleeping core costs several times what a small op does. */
const pollMilliseconds = 0.3;

const haltingKinds = new Set<StepRequest['kind']>(['put', 'run', 'call', 'reserve', 'fill']);

interface Step {
  request: StepRequest;
  payload: Buffer;
  graphText: string | undefined;
  model: ResidentModel | undefined;
}

export class Worker {
  readonly #tensors = new TensorStore();
  readonly #programs: Programs;
  readonly #graphTexts: string[] = [];
  readonly #models = new Map<number, ResidentModel>();
  readonly #lanes = new Map<number, Denque<Step>>();
  /** Lanes in which a step failed. What follows it there must not run, however soon it came. */
  readonly #halted = new Set<number>();
  /** Messages wait here, so that none takes effect in the middle of a step. */
  readonly #inbox = new Denque<[Request[], Buffer]>();
  #runningId = 0;
  #working = false;
  #pollUntil = 0;
  #reportedGpuBytes = 0;

  constructor(
    private readonly settings: EngineSettings,
    private readonly gpu: Gpu | undefined,
    private readonly replies: MessageWriter<Reply>,
  ) {
    this.#programs = new Programs(settings, gpu, () => this.#beforeSlowWork());
  }

  receive(requests: Request[], payload: Buffer): void {
    this.#inbox.push([requests, payload]);
    if (!this.#working) void this.#work();
  }

  async #work(): Promise<void> {
    this.#working = true;
    let sliceStart = performance.now();
    // A Map's iterator also visits what is added later, so moving a lane to the end makes lanes take turns.
    this.#takeMessages();
    for (const [lane, steps] of this.#lanes) {
      do {
        const running = this.#run(steps.shift()!);
        if (running) await running;
        this.gpu?.tidy();
      } while (steps.length > 0 && performance.now() - sliceStart < sliceMilliseconds);

      this.#lanes.delete(lane);
      if (steps.length > 0) this.#lanes.set(lane, steps);
      if (performance.now() - sliceStart >= sliceMilliseconds) {
        this.#flush();
        await setImmediate();
        // The first turn may have started after this pass of the event loop had polled.
        await setImmediate();
        sliceStart = performance.now();
      }
      this.#takeMessages();
    }
    this.#flush();
    this.#working = false;
    const wasPolling = this.#pollUntil > 0;
    this.#pollUntil = performance.now() + pollMilliseconds;
    if (!wasPolling) void this.#poll();
  }

  async #poll(): Promise<void> {
    while (performance.now() < this.#pollUntil) await setImmediate();
    this.#pollUntil = 0;
  }

  #takeMessages(): void {
    for (let message; (message = this.#inbox.shift());) {
      const [requests, payload] = message;
      for (const request of requests) this.#take(request, payload);
      this.gpu?.tidy();
    }
  }

  #take(request: Request, payload: Buffer): void {
    const tensors = this.#tensors;
    switch (request.kind) {
      case 'graph':
        return void (this.#graphTexts[request.number] = request.text);
      case 'model': {
        const { bytes, weightBytes, precautions } = request;
        const model = new ResidentModel(bytesIn(bytes, payload), weightBytes, this.settings, precautions, this.gpu);
        return void this.#models.set(request.number, model);
      }
      case 'drop':
        this.#models.get(request.model)!.release();
        return void this.#models.delete(request.model);
      case 'threads':
        return void (this.settings.threads = request.count);
      case 'free':
        return request.tensors.forEach((id) => tensors.free(id));
      case 'cancel':
        return this.#cancel(request.lane, request.spareReads);
      case 'store':
        return tensors.set(request.output, this.#held(tensorFromWire(request.tensor, payload)));
      case 'patch': {
        const patch = { values: tensorFromWire(request.tensor, payload), rows: request.rows };
        return tensors.set(request.target, this.#held(tensors.patched(request.target, patch)));
      }
      case 'alias':
        return tensors.set(request.output, tensors.get(request.input)!);
      default:
        return this.#enqueue(request, payload);
    }
  }

  #enqueue(request: StepRequest, payload: Buffer): void {
    let steps = this.#lanes.get(request.lane);
    if (!steps) this.#lanes.set(request.lane, (steps = new Denque()));
    const graphText = 'graph' in request ? this.#graphTexts[request.graph] : undefined;
    const hasModel = request.kind === 'call' || request.kind === 'compile' || request.kind === 'vetModel';
    steps.push({ request, payload, graphText, model: hasModel ? this.#models.get(request.model)!.claim() : undefined });
  }

  #cancel(lane: number, spareReads: boolean): void {
    const steps = this.#lanes.get(lane)?.toArray() ?? [];
    this.#lanes.delete(lane);
    this.#halted.delete(lane);
    for (const { request, payload, model } of steps) {
      model?.release();
      if (request.kind === 'read' && spareReads) this.#enqueue(request, payload);
      else this.replies.add({ id: request.id });
    }
  }

  #run(step: Step): Promise<void> | void {
    const { request, payload, graphText, model } = step;
    const { id, lane } = request;
    this.#runningId = id;
    try {
      if (request.kind === 'read') return this.#read(id, request.input);
      if (this.#halted.has(lane)) {
        model?.release();
        return this.replies.add({ id });
      }
      if (request.kind === 'put') return this.#put(id, request.output, tensorFromWire(request.tensor, payload));
      if (request.kind === 'reserve') return this.#keep(id, [request.output], [zeros(request.dtype, request.shape)]);
      if (request.kind === 'fill') return this.#fill(request, payload);
      if (request.kind !== 'run') return this.#runModel(step);

      const outputs = this.#programs.run(graphText!, this.#tensorsOf(request.inputs));
      if (!(outputs instanceof Promise)) return this.#keep(id, request.outputs, outputs);
      return outputs.then(
        (tensors) => this.#keep(id, request.outputs, tensors),
        (error: unknown) => this.#fail(request, error),
      );
    } catch (error) {
      this.#fail(request, error);
    }
  }

  async #runModel({ request, payload, graphText, model }: Step): Promise<void> {
    const { id } = request;
    this.#beforeSlowWork();
    try {
      if (request.kind === 'call')
        return this.#keep(id, request.outputs, await model!.call(this.#tensorsOf(request.inputs)));
      if (request.kind === 'vetGraph') return await this.#programs.vet(graphText!).then(() => this.replies.add({ id }));
      if (request.kind !== 'inspect') return this.replies.add({ id, inferred: (await model!.compile()).inferred });
      const { inferred, value } = await inspect(bytesIn(request.model, payload), request.upTo);
      if (value) this.replies.addWithTensor(value, (tensor) => ({ id, inferred, tensor }));
      else this.replies.add({ id, inferred });
    } catch (error) {
      this.#fail(request, error);
    } finally {
      model?.release();
    }
  }

  #beforeSlowWork(): void {
    if (this.#lanes.size > 1) this.replies.add({ id: this.#runningId, starting: true });
    this.#flush();
  }

  #flush(): void {
    const gpuBytes = this.gpu?.bytes ?? 0;
    if (gpuBytes !== this.#reportedGpuBytes) this.replies.add({ id: greeting, gpuBytes });
    this.#reportedGpuBytes = gpuBytes;
    this.replies.flush();
  }

  #held(tensor: HostTensor): HostTensor {
    return this.gpu?.hold(tensor) ?? tensor;
  }

  #put(id: number, output: number, tensor: HostTensor): void {
    if (this.gpu?.keeps(tensor)) this.gpu.checkRoom([tensor]);
    this.#keep(id, [output], [this.#held(tensor)]);
  }

  #fill({ id, input, offset, source }: Extract<StepRequest, { kind: 'fill' }>, payload: Buffer): void {
    if ('path' in source) this.#beforeSlowWork();
    fill(this.#tensors.get(input)!, offset, 'path' in source ? source : bytesIn(source, payload));
    this.#keep(id, [], []);
  }

  #tensorsOf(ids: readonly number[]): HostTensor[] {
    return ids.map((id) => this.#tensors.get(id)!);
  }

  #read(id: number, input: number): void {
    const value = this.#tensors.get(input);
    if (value) this.replies.addWithTensor(value, (tensor) => ({ id, tensor }));
    else this.replies.add({ id });
  }

  #keep(id: number, ids: readonly number[], tensors: readonly HostTensor[]): void {
    const outputs = tensors.map((tensor, position) => {
      this.#tensors.set(ids[position]!, tensor);
      const facts = { shape: tensor.shape, byteLength: sizeOf(tensor) };
      return this.gpu && !(tensor instanceof GpuTensor) ? { ...facts, inHostMemory: true } : facts;
    });
    this.replies.add({ id, outputs });
  }

  #fail({ id, lane, kind }: StepRequest, error: unknown): void {
    if (haltingKinds.has(kind)) this.#halted.add(lane);
    this.replies.add({ id, error: publicError(error, console.error).toBody() });
  }
}

function bytesIn(tensor: WireTensor, payload: Buffer): Uint8Array {
  return tensorFromWire(tensor, payload).data as Uint8Array;
}
