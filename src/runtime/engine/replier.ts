/** Answers an engine's steps, and tells the server what it needs to watch over them. */
import { sameShape, type HostTensor } from '../../protocol/tensor.js';
import { microseconds } from '../clock.js';
import type { Gpu } from './gpu.js';
import { CompiledModel } from './onnxruntime.js';
import type { MessageWriter } from './pipe.js';
import type { QueuedStep } from './queued-step.js';
import { greeting, type Reply, type Timing } from './wire.js';

export class Replier {
  #runningId = greeting;
  #started: { at: number; loading: number } | undefined;
  #reportedGpuBytes = 0;

  constructor(
    private readonly replies: MessageWriter<Reply>,
    private readonly gpu: Gpu | undefined,
    private readonly hasSeveralLanes: () => boolean,
  ) {}

  starting({ request, mode }: QueuedStep): void {
    this.#runningId = request.id;
    if (mode.isTimed) this.#started ??= { at: microseconds(), loading: CompiledModel.loadingMilliseconds };
  }

  /** Call ahead of anything that may take long or kill the process. */
  beforeSlowWork(): void {
    if (this.hasSeveralLanes()) this.replies.add({ id: this.#runningId, starting: true });
    this.flush();
  }

  askForRoom(wantsBytes: number): void {
    this.replies.add({ id: this.#runningId, wantsBytes });
    this.flush();
  }

  /** The first answer since `starting` has all of the time. */
  answer(reply: Reply, value?: HostTensor, cluster?: () => Timing['cluster']): void {
    if (this.#started) {
      const compiling = Math.round(1000 * (CompiledModel.loadingMilliseconds - this.#started.loading));
      reply.timing = { start: this.#started.at, end: microseconds(), compiling, cluster: cluster?.() };
      this.#started = undefined;
    }
    const { last } = this.replies;
    if (value) this.replies.addWithTensor(value, (tensor) => ({ ...reply, tensor }));
    else if (isRepeat(reply, last)) last.repeats = (last.repeats ?? 0) + 1;
    else this.replies.add(reply);
  }

  dropped({ request }: QueuedStep): void {
    this.#started = undefined;
    this.replies.add({ id: request.id });
  }

  flush(): void {
    const gpuBytes = this.gpu?.bytes ?? 0;
    if (gpuBytes !== this.#reportedGpuBytes) this.replies.add({ id: greeting, gpuBytes });
    this.#reportedGpuBytes = gpuBytes;
    this.replies.flush();
  }
}

function isRepeat({ id, outputs, timing }: Reply, last: Reply | undefined): last is Reply {
  if (outputs?.length !== 1 || last?.outputs?.length !== 1 || timing || last.timing) return false;
  const [facts, earlier] = [outputs[0]!, last.outputs[0]!];
  const isAlike = facts.byteLength === earlier.byteLength && facts.inHostMemory === earlier.inHostMemory;
  return isAlike && id === last.id + (last.repeats ?? 0) + 1 && sameShape(facts.shape, earlier.shape);
}
