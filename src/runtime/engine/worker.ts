/** An engine's queue of steps. It knows tensors by id, and nothing of names or sessions. */
import { setImmediate } from 'node:timers/promises';
import Denque from 'denque';
import { Vigil } from '../vigil.js';
import type { Gpu } from './gpu.js';
import { ResidentModel } from './models.js';
import { bytesIn, tensorFromWire, type MessageWriter } from './pipe.js';
import type { EngineSettings, Source } from './programs.js';
import type { Mode, QueuedStep } from './queued-step.js';
import { Replier } from './replier.js';
import { Runner } from './runner.js';
import { unpackRuns, type Reply, type Request, type StepRequest } from './wire.js';

/** How long the engine works before it reports progress and looks for frees and cancellations. */
const sliceMilliseconds = 1;

interface Message {
  readonly requests: Request[];
  readonly payload: Buffer;
}

export class Worker {
  readonly #replier: Replier;
  readonly #runner: Runner;
  readonly #sources: Source[] = [];
  readonly #models = new Map<number, ResidentModel>();
  readonly #lanes = new Map<number, Denque<QueuedStep>>();
  /** Messages wait here, so that none takes effect in the middle of a step. */
  readonly #inbox = new Denque<Message>();
  readonly #vigil = new Vigil();
  #mode: Mode = { clustering: undefined, isTimed: false };
  #working = false;

  constructor(
    private readonly settings: EngineSettings,
    private readonly gpu: Gpu | undefined,
    replies: MessageWriter<Reply>,
  ) {
    this.#replier = new Replier(replies, gpu, () => this.#lanes.size > 1);
    this.#runner = new Runner(settings, gpu, this.#replier, () => this.#wake());
  }

  receive(requests: Request[], payload: Buffer): void {
    const [first] = requests;
    if (first?.kind === 'room') return this.#runner.allowance.answered(first.refusal);
    this.#inbox.push({ requests, payload });
    this.#wake();
  }

  #wake(): void {
    if (!this.#working) void this.#work();
  }

  async #work(): Promise<void> {
    this.#working = true;
    let sliceStart = performance.now();
    this.#takeMessages();
    if (this.#runner.omitted.findOverdue()) await this.#recoverOverdue();
    // A Map's iterator also visits what is added later, so moving a lane to the end makes lanes take turns.
    for (const [lane, steps] of this.#lanes) {
      do {
        const running = this.#runner.runFirst(steps);
        if (running) await running;
        this.gpu?.tidy();
      } while (steps.length > 0 && performance.now() - sliceStart < sliceMilliseconds);

      this.#lanes.delete(lane);
      if (steps.length > 0) this.#lanes.set(lane, steps);
      if (this.#runner.allowance.isSpent) await this.#runner.allowance.renew();
      if (performance.now() - sliceStart >= sliceMilliseconds) {
        this.#replier.flush();
        await setImmediate();
        // The first turn may have started after this pass of the event loop had polled.
        await setImmediate();
        sliceStart = performance.now();
      }
      this.#takeMessages();
      if (this.#runner.omitted.findOverdue()) await this.#recoverOverdue();
    }
    this.#replier.flush();
    this.#working = false;
    this.#vigil.extend();
  }

  async #recoverOverdue(): Promise<void> {
    const { omitted } = this.#runner;
    await omitted.recover(omitted.findOverdue()!).catch(console.error);
    this.gpu?.tidy();
    this.#takeMessages();
  }

  #takeMessages(): void {
    for (let message; (message = this.#inbox.shift());) {
      for (const request of message.requests) this.#take(request, message);
      this.gpu?.tidy();
    }
  }

  #take(request: Request, message: Message): void {
    const { payload } = message;
    const runner = this.#runner;
    const { tensors } = runner;
    switch (request.kind) {
      case 'graph':
        // The server numbers them in order, and starts again when it has too many.
        this.#sources.length = request.number;
        this.#sources.push({ text: request.text, program: undefined });
        return;
      case 'model': {
        const { bytes, weightBytes, precautions } = request;
        const model = new ResidentModel(bytesIn(bytes, payload), weightBytes, this.settings, precautions, this.gpu);
        this.#models.set(request.number, model);
        return;
      }
      case 'room':
        return;
      case 'mode':
        this.#mode = request;
        return;
      case 'drop':
        this.#models.get(request.model)!.release();
        this.#models.delete(request.model);
        return;
      case 'threads':
        runner.clusters.clear();
        this.settings.threads = request.count;
        return;
      case 'free':
        for (const id of request.tensors) if (!runner.omitted.free(id)) tensors.free(id);
        return;
      case 'cancel':
        return this.#cancel(request.lane, request.spareReads);
      case 'store':
        return tensors.set(request.output, runner.held(tensorFromWire(request.tensor, payload)));
      case 'patch': {
        const patch = { values: tensorFromWire(request.tensor, payload), rows: request.rows };
        return tensors.set(request.target, runner.held(tensors.patched(request.target, patch)));
      }
      case 'alias':
        return tensors.set(request.output, tensors.get(request.input)!);
      case 'runs':
        for (const run of unpackRuns(request)) this.#enqueue(this.#stepFor(run, message));
        return;
      default:
        return this.#enqueue(this.#stepFor(request, message));
    }
  }

  #stepFor(request: StepRequest, message: Message): QueuedStep {
    const { kind } = request;
    const hasModel = kind === 'call' || kind === 'compile' || kind === 'vetModel';
    return {
      request,
      message,
      mode: this.#mode,
      source: kind === 'run' || kind === 'vetGraph' ? this.#sources[request.graph] : undefined,
      model: hasModel ? this.#models.get(request.model)!.claim() : undefined,
      isAlone: !this.#mode.clustering || (kind !== 'run' && kind !== 'put'),
      onSuccess: undefined,
    };
  }

  #enqueue(step: QueuedStep): void {
    let steps = this.#lanes.get(step.request.lane);
    if (!steps) this.#lanes.set(step.request.lane, (steps = new Denque()));
    steps.push(step);
  }

  #cancel(lane: number, spareReads: boolean): void {
    const steps = this.#lanes.get(lane)?.toArray() ?? [];
    this.#lanes.delete(lane);
    this.#runner.halted.delete(lane);
    for (const step of steps) {
      step.model?.release();
      if (step.request.kind === 'read' && spareReads) this.#enqueue(step);
      else this.#replier.dropped(step);
    }
  }
}
