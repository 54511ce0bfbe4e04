/**
 * The calls that wait for one function. It makes one run at a time, so a batch grows while the engine is busy, and a
 * run that kills the engine takes no other with it.
 */
import { LRUCache } from 'lru-cache';
import { EagerError } from '../../protocol/errors.js';
import type { BatchingSettings } from '../../protocol/served.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { joinRows, rowLayoutOf, rowsOf, sliceRows } from './rows.js';
import type { Runner } from './runner.js';

interface Call {
  readonly inputs: readonly HostTensor[];
  readonly rows: number;
  readonly signal: AbortSignal;
  readonly resolve: (outputs: HostTensor[]) => void;
  readonly reject: (error: unknown) => void;
}

interface Batch {
  /** undefined for a call that runs alone. */
  readonly layout: string | undefined;
  readonly calls: Set<Call>;
  rows: number;
  /** Set for as long as the batch waits for more calls. */
  delay: NodeJS.Timeout | undefined;
}

const maximumWaitingCalls = 4096;
/** How long a run may go on once all its callers have left. */
const abandonedMilliseconds = 1000;
/** How long a function that is not called keeps its engine. */
const idleMilliseconds = 300_000;

const unwanted = new EagerError('CANCELLED', 'No caller is waiting for the function.');

export class Scheduler {
  readonly counts = { calls: 0, runs: 0 };

  /** In order of arrival. */
  readonly #batches = new Set<Batch>();
  /** For each layout, the batch that can still take calls. */
  readonly #open = new Map<string, Batch>();
  /** For each layout that has been joined, whether the outputs had a row for each row of the inputs. */
  readonly #splittable = new LRUCache<string, boolean>({ max: 1024 });
  readonly #idleTimer = setTimeout(() => this.#waiting === 0 && this.runner.rest(unwanted), idleMilliseconds).unref();
  #waiting = 0;
  #working = false;
  /** The calls that the engine is running for, and what ends the run once none of them is wanted. */
  #running: { calls: readonly Call[]; deadline?: NodeJS.Timeout } | undefined;
  #draining = false;

  constructor(
    private readonly runner: Runner,
    private readonly batching: BatchingSettings | undefined,
  ) {}

  /** Takes one tensor for each input, in order, and gives one for each output. */
  async call(inputs: readonly HostTensor[], signal: AbortSignal): Promise<HostTensor[]> {
    signal.throwIfAborted();
    if (this.#waiting >= maximumWaitingCalls) {
      const message = `${maximumWaitingCalls} calls are waiting for the function, which is the limit.`;
      throw new EagerError('RESOURCE_EXHAUSTED', message, { reason: 'LIMIT_EXCEEDED', retryable: true });
    }
    this.counts.calls++;
    this.#waiting++;
    return new Promise<HostTensor[]>((resolve, reject) => {
      const call = { inputs, rows: rowsOf(inputs), signal, resolve, reject };
      const batch = this.#enqueue(call);
      signal.addEventListener('abort', () => this.#withdraw(call, batch));
      void this.#work();
    }).finally(() => this.#waiting--);
  }

  /** Runs the calls that are waiting, with no more delay, and then gives up the engine. */
  drain(): void {
    this.#draining = true;
    for (const batch of this.#open.values()) this.#seal(batch);
    void this.#work();
  }

  #enqueue(call: Call): Batch {
    const { maxBatchSize = 1, maxDelayMs = 0 } = this.batching ?? {};
    const given = call.rows > 0 && call.rows < maxBatchSize ? rowLayoutOf(call.inputs) : undefined;
    const layout = given && this.#splittable.get(given) !== false ? given : undefined;
    let batch = layout === undefined ? undefined : this.#open.get(layout);
    if (!batch || batch.rows + call.rows > maxBatchSize) {
      if (batch) this.#seal(batch);
      batch = this.#startBatch(layout, maxDelayMs);
    }
    batch.calls.add(call);
    batch.rows += call.rows;
    if (batch.rows >= maxBatchSize) this.#seal(batch);
    return batch;
  }

  #startBatch(layout: string | undefined, delayMs: number): Batch {
    const batch: Batch = { layout, calls: new Set(), rows: 0, delay: undefined };
    this.#batches.add(batch);
    if (layout === undefined) return batch;
    this.#open.set(layout, batch);
    const fallDue = (): void => {
      batch.delay = undefined;
      void this.#work();
    };
    if (delayMs > 0 && !this.#draining) batch.delay = setTimeout(fallDue, delayMs);
    return batch;
  }

  #seal(batch: Batch): void {
    clearTimeout(batch.delay);
    batch.delay = undefined;
    if (batch.layout !== undefined && this.#open.get(batch.layout) === batch) this.#open.delete(batch.layout);
  }

  #withdraw(call: Call, batch: Batch): void {
    call.reject(call.signal.reason);
    batch.calls.delete(call);
    batch.rows -= call.rows;
    if (batch.calls.size === 0) {
      this.#seal(batch);
      this.#batches.delete(batch);
    }
    if (this.#running?.calls.every(({ signal }) => signal.aborted)) {
      this.#running.deadline ??= setTimeout(() => this.runner.rest(unwanted), abandonedMilliseconds);
    }
  }

  async #work(): Promise<void> {
    if (this.#working) return;
    this.#working = true;
    for (let batch; (batch = this.#takeDue());) {
      const calls = [...batch.calls];
      if (calls.length > 1 && (await this.#runJoined(calls, batch.layout!))) continue;
      for (const call of calls) {
        if (!call.signal.aborted) await this.#run(call.inputs, [call]).then(call.resolve, call.reject);
      }
    }
    this.#working = false;
    if (!this.#draining) return void this.#idleTimer.refresh();
    clearTimeout(this.#idleTimer);
    this.runner.rest(unwanted);
  }

  #takeDue(): Batch | undefined {
    for (const batch of this.#batches) {
      if (batch.delay) continue;
      this.#batches.delete(batch);
      this.#seal(batch);
      return batch;
    }
    return undefined;
  }

  /** Returns false when the calls must run one by one, so that each gets its own result or its own error. */
  async #runJoined(calls: readonly Call[], layout: string): Promise<boolean> {
    const [first] = calls as [Call];
    try {
      const inputs = first.inputs.map((_, position) => joinRows(calls.map((call) => call.inputs[position]!)));
      const outputs = await this.#run(inputs, calls);
      let splittable = rowsOf(outputs) === rowsOf(inputs) && this.#splittable.get(layout);
      // Sizes can agree by chance, as a square matrix's do with its transpose's. A second batch size shows that up.
      if (splittable === undefined) {
        const alone = await this.#run(first.inputs, calls);
        splittable = rowsOf(alone) === first.rows && rowLayoutOf(alone) === rowLayoutOf(outputs);
      }
      this.#splittable.set(layout, splittable);
      if (!splittable) return false;
      let start = 0;
      for (const { rows, resolve } of calls) {
        resolve(outputs.map((output) => sliceRows(output, start, rows)));
        start += rows;
      }
      return true;
    } catch {
      return false;
    }
  }

  async #run(inputs: readonly HostTensor[], calls: readonly Call[]): Promise<HostTensor[]> {
    this.counts.runs++;
    this.#running = { calls };
    try {
      return await this.runner.run(inputs);
    } finally {
      clearTimeout(this.#running.deadline);
      this.#running = undefined;
    }
  }
}
