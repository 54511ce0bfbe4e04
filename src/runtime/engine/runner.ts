/** Does an engine's steps, alone or as clusters, and keeps what they make. */
import type Denque from 'denque';
import { publicError } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { then, type Eventually } from '../eventually.js';
import { Allowance } from './allowance.js';
import { ClusterCache, type Match } from './clustering/cluster-cache.js';
import { Omitted } from './clustering/omitted.js';
import { quickMilliseconds } from './costs.js';
import { fill, zeros } from './filling.js';
import { GpuTensor, sizeOf } from './gpu-tensor.js';
import type { Gpu } from './gpu.js';
import { inspect } from './models.js';
import { bytesIn, tensorFromWire } from './pipe.js';
import { Programs, type EngineSettings } from './programs.js';
import type { QueuedStep } from './queued-step.js';
import type { Replier } from './replier.js';
import { TensorStore } from './store.js';
import type { Reply, StepRequest, TensorFacts } from './wire.js';

const haltingKinds = new Set<StepRequest['kind']>(['put', 'run', 'call', 'reserve', 'fill']);

export class Runner {
  readonly tensors = new TensorStore();
  readonly allowance: Allowance;
  readonly clusters: ClusterCache;
  readonly omitted: Omitted;
  /** Lanes in which a step failed. What follows it there must not run, however soon it came. */
  readonly halted = new Set<number>();
  readonly #programs: Programs;
  /** The first step of the last cluster that failed, whose time includes the attempt. */
  #replayedId: number | undefined;

  /** `wake` is called when `omitted` may have something overdue. */
  constructor(
    settings: EngineSettings,
    private readonly gpu: Gpu | undefined,
    private readonly replier: Replier,
    wake: () => void,
  ) {
    this.allowance = new Allowance(replier);
    const programs = new Programs(settings, gpu, () => replier.beforeSlowWork());
    this.#programs = programs;
    this.clusters = new ClusterCache(settings, gpu, { programs, tensors: this.tensors, isOnGpu: gpu !== undefined });
    this.omitted = new Omitted(programs, this.tensors, wake);
  }

  /** Runs the first step of a lane, and perhaps more. It never fails. */
  runFirst(queue: Denque<QueuedStep>): Eventually<void> {
    const step = queue.peekFront()!;
    this.replier.starting(step);
    const match = step.isAlone || this.halted.has(step.request.lane) ? undefined : this.clusters.match(queue);
    if (!match) return this.#runAlone(queue.shift()!);
    if (!match.isNew) return this.#runCluster(match, queue);
    this.replier.beforeSlowWork();
    return this.clusters.compile(match).then(
      () => this.#runCluster(match, queue),
      () => this.#runAlone(queue.shift()!),
    );
  }

  /** The tensor as this engine keeps it, which is on its GPU if it can be. */
  held(tensor: HostTensor): HostTensor {
    return this.gpu?.hold(tensor) ?? tensor;
  }

  /** If it fails, its steps stay in the queue, and run alone so that the error is told of the right one. */
  #runCluster(match: Match, queue: Denque<QueuedStep>): Eventually<void> {
    const { stretch, cluster, isNew } = match;
    const { facts, wanted, milliseconds, bytes } = cluster.plan;
    if (milliseconds > quickMilliseconds) this.replier.beforeSlowWork();
    let tensorIn, puts;
    try {
      this.gpu?.checkRoom(
        stretch.values.filter((value) => value !== undefined),
        bytes,
      );
      tensorIn = cluster.run(stretch.values);
      puts = stretch.steps.map(({ request }) => request.kind === 'put' && this.held(stretch.given(request.output)));
      cluster.record++;
    } catch {
      this.clusters.failed(match);
      this.#replayedId = queue.peekFront()!.request.id;
      return this.#runAlone(queue.shift()!);
    }

    const omitted = stretch.ids.filter((_, slot) => !wanted[slot] && !stretch.values[slot]);
    const describe = () => ({
      ops: stretch.members.map(({ program }) => program.graph.nodes[0]!.op),
      folded: cluster.foldedCount,
      omitted: omitted.length,
      isNew,
    });
    this.omitted.add(stretch, omitted);
    const keep = (id: number, slot: number) => (wanted[slot] ? this.#keep(id, tensorIn(slot)) : facts[slot]!);
    let member = 0;
    for (const put of puts) {
      const request = queue.shift()!.request as Extract<StepRequest, { kind: 'put' | 'run' }>;
      const first = request.kind === 'run' ? stretch.members[member++]!.firstOutput : 0;
      const outputs =
        request.kind === 'run'
          ? request.outputs.map((id, position) => keep(id, first + position))
          : [this.#keep(request.output, put as HostTensor)];
      this.replier.answer({ id: request.id, outputs }, undefined, describe);
    }
  }

  #runAlone(step: QueuedStep): Eventually<void> {
    const { request, model } = step;
    if (request.kind !== 'read' && this.halted.has(request.lane)) {
      model?.release();
      return this.replier.dropped(step);
    }
    try {
      const running = this.#run(step);
      if (running) return running.catch((error: unknown) => this.#fail(request, error)).finally(() => model?.release());
    } catch (error) {
      this.#fail(request, error);
    }
    model?.release();
  }

  #run(step: QueuedStep): Eventually<void> {
    const { request } = step;
    const { payload } = step.message;
    const maker = this.omitted.makerOf(inputsOf(request));
    if (maker) return this.omitted.recover(maker).then(() => this.#run(step));

    switch (request.kind) {
      case 'run': {
        const start = step.onSuccess ? performance.now() : 0;
        const program = this.#programs.prepare(step.source!);
        return then(this.#programs.run(program, this.#tensorsOf(request.inputs), this.allowance), (outputs) => {
          const facts = this.#made(request.id, request.outputs, outputs);
          step.onSuccess?.(outputs, facts, performance.now() - start);
        });
      }
      case 'read':
        return this.replier.answer({ id: request.id }, this.tensors.get(request.input));
      case 'put': {
        const tensor = tensorFromWire(request.tensor, payload);
        if (this.gpu?.keeps(tensor)) this.gpu.checkRoom([tensor]);
        return void this.#made(request.id, [request.output], [this.held(tensor)]);
      }
      case 'reserve':
        return void this.#made(request.id, [request.output], [zeros(request.dtype, request.shape)]);
      case 'fill': {
        const { source } = request;
        if ('path' in source) this.replier.beforeSlowWork();
        fill(this.tensors.get(request.input)!, request.offset, 'path' in source ? source : bytesIn(source, payload));
        return void this.#made(request.id, [], []);
      }
      default:
        return this.#runModel(step);
    }
  }

  async #runModel({ request, message, source, model }: QueuedStep): Promise<void> {
    const { id } = request;
    this.replier.beforeSlowWork();
    switch (request.kind) {
      case 'call': {
        // An imported model may declare any shapes at all.
        const allowance = request.isTraced ? this.allowance : undefined;
        return void this.#made(id, request.outputs, await model!.call(this.#tensorsOf(request.inputs), allowance));
      }
      case 'vetGraph':
        await this.#programs.vet(source!);
        return this.replier.answer({ id });
      case 'inspect': {
        const { inferred, value } = await inspect(bytesIn(request.model, message.payload), request.upTo);
        return this.replier.answer({ id, inferred }, value);
      }
      default:
        // Compiling a model is also how it is vetted.
        return this.replier.answer({ id, inferred: (await model!.compile()).inferred });
    }
  }

  #tensorsOf(ids: readonly number[]): HostTensor[] {
    return ids.map((id) => this.tensors.get(id)!);
  }

  #made(id: number, ids: readonly number[], tensors: readonly HostTensor[]): TensorFacts[] {
    const outputs = tensors.map((tensor, position) => this.#keep(ids[position]!, tensor));
    this.#answerAlone({ id, outputs });
    return outputs;
  }

  #keep(id: number, tensor: HostTensor): TensorFacts {
    this.tensors.set(id, tensor);
    const facts = { shape: tensor.shape, byteLength: sizeOf(tensor) };
    this.allowance.made(facts.byteLength);
    return this.gpu && !(tensor instanceof GpuTensor) ? { ...facts, inHostMemory: true } : facts;
  }

  #fail({ id, lane, kind }: StepRequest, error: unknown): void {
    if (haltingKinds.has(kind)) this.halted.add(lane);
    this.#answerAlone({ id, error: publicError(error, console.error).toBody() });
  }

  #answerAlone(reply: Reply): void {
    this.replier.answer(reply, undefined, reply.id === this.#replayedId ? () => 'failed' : undefined);
  }
}

function inputsOf(request: StepRequest): readonly number[] {
  if ('inputs' in request) return request.inputs;
  return 'input' in request ? [request.input] : [];
}
