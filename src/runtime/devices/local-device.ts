import { EagerError } from '../../protocol/errors.js';
import type { ClusteringOptions, SessionOptions } from '../../protocol/sessions.js';
import type { Clustering } from '../engine/wire.js';
import type { SharedValue } from '../variables/shared.js';
import { usableCores } from './cores.js';
import { newIncarnation, type Device, type DeviceStep } from './device.js';
import type { EnginePool, Lease, Purpose } from './engine-pool.js';

export const cpuName = (task: string, index: number): string => `${task}/device:CPU:${index}`;

/** A session's device on this machine: a lease on an engine, which is taken anew when the engine dies. */
export class LocalDevice implements Device {
  readonly type: string = 'CPU';
  readonly canFill: boolean = true;
  readonly canTime = true;
  incarnation = newIncarnation();
  #lease: Lease | undefined;
  #closed = false;

  constructor(
    private readonly pool: EnginePool,
    private readonly purpose: Purpose,
    readonly name: string,
    private readonly clustering: Clustering | undefined,
    /** Only for an engine that is not shared. By default a kernel may use every core. */
    private readonly threads?: number,
  ) {}

  /** Takes the lease now, and not at the first step. */
  start(): this {
    this.#takeLease();
    return this;
  }

  submit(lane: number, step: DeviceStep): void {
    let lease;
    try {
      lease = this.#lease ?? this.#takeLease();
    } catch (error) {
      return queueMicrotask(() => step.finish({ error: error as EagerError }));
    }
    lease.engine.submit(lane, step, this.clustering);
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
    this.#closed = true;
    this.#lease?.end();
  }

  #takeLease(): Lease {
    if (this.#closed) throw new EagerError('CANCELLED', 'The session was closed.');
    this.#lease = this.pool.lease(this.purpose, this.#restart);
    this.#lease.engine.useThreads(this.threads);
    return this.#lease;
  }

  readonly #restart = (cause: EagerError): void => {
    this.incarnation.failure = new EagerError('UNAVAILABLE', `The tensor was lost with its engine. ${cause.message}`, {
      reason: 'ENGINE_DIED',
      retryable: false,
      cause,
    });
    const { quota, bytes } = this.incarnation;
    quota?.add(-bytes);
    this.incarnation = { ...newIncarnation(), quota };
    this.#lease = undefined;
  };
}

export function clusteringOf(options: ClusteringOptions): Clustering | undefined {
  return options.clustering
    ? { minimumSize: options.minimumClusterSize, foldsConstants: options.constantFolding }
    : undefined;
}

/** A device with its own share of the cores needs its own engine. If one cannot be had, none is kept. */
export function cpuDevicesFor(
  task: string,
  pool: EnginePool,
  purpose: Purpose,
  { cpuDevices, threads, forTask }: SessionOptions,
  clustering: Clustering | undefined,
): [LocalDevice, ...LocalDevice[]] {
  const count = cpuDevices ?? 1;
  if (count === 1 && !threads) {
    const device = new LocalDevice(pool, purpose, cpuName(task, 0), clustering);
    // Another task may have come only for a shared object, which needs no engine.
    return [forTask == null ? device.start() : device];
  }
  const share = Math.min(threads ?? Math.max(Math.floor(usableCores() / count), 1), usableCores());
  const devices: LocalDevice[] = [];
  try {
    while (devices.length < count)
      devices.push(new LocalDevice(pool, 'dedicated', cpuName(task, devices.length), clustering, share).start());
  } catch (error) {
    for (const device of devices) device.close();
    throw error;
  }
  return devices as [LocalDevice];
}
