import { exhausted, type EagerError } from '../../protocol/errors.js';
import { maximumJsonReplyBytes } from '../../protocol/limits.js';
import { getOrInsert } from '../../protocol/maps.js';
import { crowded, freeValueBytes, listCharges } from '../buffers.js';
import { Executor } from '../executor.js';
import { TraceNames } from '../functions/trace-names.js';
import type { Trace } from '../functions/trace.js';
import { isListName, Names } from '../names.js';
import type { Session } from '../session.js';
import { none } from '../short-lists.js';
import type { Task } from '../task.js';
import { ownExecutor } from '../turns.js';
import { Context, type ListOptions } from './context.js';

/** What the commands of one list share. */
export class ListContext {
  readonly names: Names;
  #traceNames: Map<Trace, TraceNames> | undefined;
  #jsonBytes = 0;
  #binaryBytes = 0;
  /** What it holds of the tenant's buffers. */
  #heldBytes = 0;

  constructor(
    readonly session: Session,
    readonly options: ListOptions,
  ) {
    this.names = new Names(session.namespace, session.limits.names);
  }

  for(task: Task, executor: Executor, halt: EagerError | undefined): Context {
    task.isDelegated = this.session.forTask !== undefined;
    return new Context(this, task, executor, halt, executor.trace, { resources: none });
  }

  namesIn(trace: Trace | undefined): Names {
    if (!trace) return this.names;
    this.#traceNames ??= new Map();
    return getOrInsert(
      this.#traceNames,
      trace,
      () => new TraceNames(trace, this.namesIn(trace.parent), this.session.limits.names),
    );
  }

  /** Frees what belongs to the list, which includes an unfinished trace whose name does. */
  end(): void {
    this.names.end();
    for (const [trace, names] of this.#traceNames ?? []) {
      names.end();
      if (isListName(trace.functionName)) trace.close();
    }
  }

  executorNamed(name: string): Executor {
    return name === ownExecutor ? this.session.executor : this.names.get(name, Executor);
  }

  findExecutor(name: string): Executor | undefined {
    const found = name === ownExecutor ? this.session.executor : this.names.find(name);
    return found instanceof Executor ? found : undefined;
  }

  holdCommands(count: number): void {
    const { payload, receivedBytes = 0 } = this.options;
    const payloadBytes = Math.min(payload?.length ?? 0, receivedBytes);
    this.#hold(count * listCharges.command + (receivedBytes - payloadBytes) * listCharges.jsonByte + payloadBytes);
  }

  /** Keeps room for a value until the list has finished, or says why there is none. One caller never gets all of it. */
  holdValue(bytes: number): EagerError | undefined {
    if (bytes <= freeValueBytes) return undefined;
    const { buffers } = this.session.tenant;
    const unsent = this.options.unsentBytes?.() ?? 0;
    if (unsent >= buffers.limit / 2) {
      return crowded(
        `${unsent} bytes of replies are still unread on this socket, and half of --max-buffered-bytes is the limit.`,
      );
    }
    const refusal = buffers.refusal(this.#heldBytes);
    if (!refusal) this.#hold(bytes);
    return refusal;
  }

  letGo(): void {
    this.#hold(-this.#heldBytes);
  }

  #hold(bytes: number): void {
    this.#heldBytes += bytes;
    this.session.tenant.buffers.add(bytes);
  }

  /** Counts a value against what one list may read. */
  chargeReply(jsonBytes: number, byteLength: number): void {
    if (this.#jsonBytes + jsonBytes > maximumJsonReplyBytes) {
      throw exhausted(
        `One list of commands may read ${maximumJsonReplyBytes} bytes of JSON. Read less at once, or read it as bytes.`,
      );
    }
    const limit = Math.max(this.session.limits.tensorBytes, maximumJsonReplyBytes);
    if (this.#binaryBytes + byteLength > limit) {
      throw exhausted(`One list of commands may read ${limit} bytes (--max-tensor-bytes). Read less at once.`);
    }
    this.#jsonBytes += jsonBytes;
    this.#binaryBytes += byteLength;
  }
}
