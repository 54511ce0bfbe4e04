import { randomUUID } from 'node:crypto';
import { EagerError } from '../../protocol/errors.js';
import type { SharedValue } from '../variables/shared.js';
import { localTask } from './device-names.js';
import type { Device, DeviceStep, Incarnation } from './device.js';
import type { EnginePool, Lease, Purpose } from './engine-pool.js';

export const cpuName = `${localTask}/device:CPU:0`;

/** A session's CPU: a lease on an engine, which is taken anew when the engine dies. */
export class LocalDevice implements Device {
  readonly name = cpuName;
  readonly type = 'CPU';
  incarnation = newIncarnation();
  #lease: Lease | undefined;

  constructor(
    private readonly pool: EnginePool,
    private readonly purpose: Purpose,
  ) {
    this.#takeLease();
  }

  submit(lane: number, step: DeviceStep): void {
    let lease;
    try {
      lease = this.#lease ?? this.#takeLease();
    } catch (error) {
      return queueMicrotask(() => step.finish({ error: error as EagerError }));
    }
    lease.engine.submit(lane, step);
  }

  cancel(lane: number, spareReads: boolean): void {
    this.#lease?.engine.cancel(lane, spareReads);
  }

  recall(value: SharedValue, id: number): void {
    (this.#lease ?? this.#takeLease()).engine.replicas.recall(value, id);
  }

  remember(value: SharedValue, id: number): void {
    this.#lease?.engine.replicas.remember(value, id);
  }

  free(id: number, byteLength: number): void {
    this.#lease?.engine.free(id, byteLength);
  }

  /** `free` still works afterwards, for the outputs of steps that were running. */
  close(): void {
    this.#lease?.engine.off('death', this.#restart);
    this.#lease?.end();
  }

  #takeLease(): Lease {
    this.#lease = this.pool.lease(this.purpose);
    this.#lease.engine.once('death', this.#restart);
    return this.#lease;
  }

  readonly #restart = (cause: EagerError): void => {
    this.incarnation.failure = new EagerError('UNAVAILABLE', `The tensor was lost with its engine. ${cause.message}`, {
      reason: 'ENGINE_DIED',
      retryable: false,
      cause,
    });
    this.incarnation = newIncarnation();
    this.#lease = undefined;
  };
}

function newIncarnation(): Incarnation {
  return { id: randomUUID(), tensors: 0, bytes: 0 };
}
