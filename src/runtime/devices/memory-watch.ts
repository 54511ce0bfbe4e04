/** Notices an engine that swells during one step, as it may when a size depends on the data or is inside a function. */
import type { DeviceStep } from './device.js';
import { isMemoryShort } from './machine-memory.js';

/** Any step may take this much, for compiling and for scratch. */
const scratchBytes = 512 * 2 ** 20;
/** The binding copies each output, and a model is copied several times while it is compiled. */
const copies = { output: 2, model: 4 };
/** An op on float16 may be done in float32, with its inputs and its output converted. */
const tensorsForOp = 8;
const periodMilliseconds = 50;

export interface Watched {
  /** The step that is running, if any is. */
  step(): DeviceStep | undefined;
  residentBytes(): number;
  /** How many bytes it has been sent, and how many of those it has read. */
  traffic(): { sent: number; read: number };
  swelled(message: string): void;
}

export class MemoryWatch {
  #timer: NodeJS.Timeout | undefined;
  #step: DeviceStep | undefined;
  #start: { resident: number; read: number } | undefined;

  constructor(
    private readonly engine: Watched,
    private readonly tensorBytes: number,
    private readonly isShort = isMemoryShort,
  ) {}

  /** It goes on until it finds no step. */
  start(): void {
    // Replies that have come are read first, so that a step that has finished is not blamed.
    this.#timer ??= setInterval(() => setImmediate(() => this.look()), periodMilliseconds).unref();
  }

  /** Nothing is measured until a step has been met twice. */
  look(): void {
    const { engine } = this;
    const step = engine.step();
    if (!step) {
      clearInterval(this.#timer);
      this.#timer = undefined;
    }
    if (!step || step !== this.#step) {
      this.#step = step;
      this.#start = undefined;
      return;
    }
    const [resident, { sent, read }] = [engine.residentBytes(), engine.traffic()];
    const start = (this.#start ??= { resident, read });
    const growth = resident - start.resident;
    const excess = this.#excessOf(step, growth - (sent - start.read));
    if (excess) engine.swelled(`An op took ${growth} bytes of memory, ${excess}, so its engine was stopped.`);
  }

  #excessOf({ work, outputs, quota, reservedBytes = 0 }: DeviceStep, growth: number): string | undefined {
    if (work.kind === 'put' || work.kind === 'read' || work.kind === 'fill') return undefined;
    const modelBytes = 'model' in work ? work.model.weightBytes : 'bytes' in work ? work.bytes.length : 0;
    const bytes = growth - scratchBytes - copies.model * modelBytes;
    if (bytes <= 0) return undefined;
    if (quota && bytes > copies.output * (quota.room + reservedBytes)) {
      return `which there is no room for (${quota.tightest.flag})`;
    }
    if (work.kind === 'run' && bytes > tensorsForOp * outputs.length * this.tensorBytes) {
      return 'which is far more than its outputs may have (--max-tensor-bytes)';
    }
    return this.isShort() ? 'and the machine has next to none left' : undefined;
  }
}
