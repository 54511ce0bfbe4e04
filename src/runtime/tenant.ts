import { randomBytes } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import type { Logger } from 'pino';
import type { DeviceKind } from '../plugin/index.js';
import { originOf } from '../protocol/cluster.js';
import { EagerError, quote } from '../protocol/errors.js';
import type { Limits } from '../protocol/limits.js';
import type { ClusteringOptions, DeviceDescription, SessionOptions } from '../protocol/sessions.js';
import type { Files } from '../storage/files.js';
import type { FunctionFiles } from '../storage/function-files.js';
import { Buffers } from './buffers.js';
import type { Cluster } from './cluster/cluster.js';
import { Sources } from './cluster/sources.js';
import { CommandTally } from './command-tally.js';
import { usableCores } from './devices/cores.js';
import { describeDevice, type Place } from './devices/device.js';
import { EnginePool, type Purpose } from './devices/engine-pool.js';
import type { FoundGpus } from './devices/find-gpus.js';
import { GpuDevice, SharedGpu } from './devices/gpu-device.js';
import { clusteringOf, cpuDevicesFor, cpuName } from './devices/local-device.js';
import { MirroredFunctions } from './serving/mirror.js';
import { Rendezvous } from './queues/rendezvous.js';
import { SharedQueues } from './queues/shared-queues.js';
import { Quota } from './quota.js';
import { ServedFunctions, type RegistrySetup } from './serving/registry.js';
import { Session, type Surroundings } from './session.js';
import { SharedVariables } from './variables/shared.js';

export interface TenantOptions {
  name: string;
  cluster: Cluster;
  files: Files;
  functionFiles: FunctionFiles | undefined;
  deviceKinds: ReadonlyMap<string, DeviceKind>;
  engines: number;
  clustering: ClusteringOptions;
  gpus: FoundGpus | undefined;
  gpuMemory: number;
  opTimeoutSeconds: number;
  idleSeconds: number;
  unclaimedSeconds: number;
  limits: Limits;
  log: Logger;
}

const closings = {
  SESSION_CLOSED: 'The session was closed.',
  SESSION_EXPIRED: 'The session expired, after its idleSeconds with no use and no open socket.',
} as const;

/** Everything that one group of callers shares: sessions, variables, functions, files and engines. */
export class Tenant implements Surroundings {
  /** All that its sessions and shared objects hold on this task. */
  readonly quota: Quota;
  readonly buffers: Buffers;
  pace: Surroundings['pace'];
  readonly engines: EnginePool;
  readonly variables: SharedVariables;
  readonly queues: SharedQueues;
  readonly rendezvous: Rendezvous;
  readonly sources: Sources;
  readonly files: Files;
  readonly functions: ServedFunctions;
  readonly tally = new CommandTally();
  readonly liveSessions = new Set<Session>();
  isDraining = false;
  readonly #gpus: readonly SharedGpu[];
  readonly #sessions = new Map<string, Session>();
  readonly #ended = new LRUCache<string, keyof typeof closings>({ maxSize: 65_536, sizeCalculation: () => 1 });

  constructor(private readonly options: TenantOptions) {
    const { engines, gpus, gpuMemory, opTimeoutSeconds, limits, log } = options;
    const { engines: maximumEngines, tensorBytes } = limits;
    this.files = options.files;
    const quota = (this.quota = new Quota(limits.tenantBytes, 'The tenant', '--max-tenant-bytes'));
    this.buffers = new Buffers(limits.bufferedBytes, new Buffers(2 * limits.bufferedBytes));
    const serving: RegistrySetup = {
      files: options.functionFiles,
      openSession: (purpose) => this.#newSession('', {}, purpose, log),
      limits,
      quota: new Quota(limits.sharedBytes, 'Served functions', '--max-shared-bytes', quota),
      log,
    };
    const isChief = this.cluster.chief === this.cluster.name;
    this.functions = isChief ? new ServedFunctions(serving) : new MirroredFunctions(serving, this.cluster);
    this.variables = new SharedVariables(limits, quota);
    this.queues = new SharedQueues(limits, quota);
    this.rendezvous = new Rendezvous(limits.unclaimedBytes, options.unclaimedSeconds, quota);
    this.sources = new Sources(options.cluster, (id) => this.session(id));
    options.cluster.on('lost', (task) => {
      for (const session of this.#sessions.values()) if (session.forTask === task) this.closeSession(session);
    });
    const pool = {
      engines,
      maximumEngines,
      keepsSpare: true,
      opTimeoutSeconds,
      tensorBytes,
      threads: usableCores(),
      log,
    };
    this.engines = new EnginePool(pool);
    this.#gpus = Array.from(
      { length: gpus?.count ?? 0 },
      (_, index) =>
        new SharedGpu(
          options.cluster.name,
          { provider: gpus!.provider, index, memoryBytes: gpuMemory },
          gpus!.model,
          pool,
        ),
    );
  }

  get name(): string {
    return this.options.name;
  }

  get limits(): Limits {
    return this.options.limits;
  }

  get cluster(): Cluster {
    return this.options.cluster;
  }

  get deviceKinds(): ReadonlyMap<string, DeviceKind> {
    return this.options.deviceKinds;
  }

  get pools(): [device: string, pool: EnginePool][] {
    const gpus = this.#gpus.map(({ engines }, index): [string, EnginePool] => [`GPU:${index}`, engines]);
    return [['CPU', this.engines], ...gpus];
  }

  incarnationOf({ name }: Pick<Place, 'name'>): string {
    const { deaths } = this.#gpus.find((gpu) => gpu.name === name)?.engines ?? this.engines;
    return `${this.cluster.incarnation}-${deaths}`;
  }

  describeDevices(): DeviceDescription[] {
    const inUse = [...this.#sessions.values()].flatMap((session) => session.devices.map(describeDevice));
    const describe = (name: string, type: string, gpu?: SharedGpu): DeviceDescription => {
      // A session's further CPU devices are shares of the one CPU.
      const held = inUse.filter((device) => (gpu ? device.name === name : device.type === type));
      const total = (key: 'tensors' | 'bytes' | 'hostBytes') => held.reduce((sum, device) => sum + device[key]!, 0);
      const common = {
        name,
        type,
        incarnation: this.incarnationOf({ name }),
        tensors: total('tensors'),
        bytes: total('bytes'),
      };
      return gpu ? { ...common, hostBytes: total('hostBytes'), gpu: gpu.describe() } : common;
    };
    return [describe(cpuName(this.cluster.name, 0), 'CPU'), ...this.#gpus.map((gpu) => describe(gpu.name, 'GPU', gpu))];
  }

  openSession(options: SessionOptions): Session {
    if (this.#sessions.size >= this.limits.sessions) {
      const message = `${this.limits.sessions} sessions are open, which is the limit (--max-sessions). Close one.`;
      throw new EagerError('RESOURCE_EXHAUSTED', message, { reason: 'LIMIT_EXCEEDED', retryable: true });
    }
    const { self, incarnation } = this.cluster;
    const id = `${self.job}.${self.index}-${incarnation}-${randomBytes(16).toString('hex')}`;
    const log = this.options.log.child({ session: id });
    const onIdle = (): void => this.closeSession(session, 'SESSION_EXPIRED');
    const session = this.#newSession(id, options, options.isolation ?? 'shared', log, onIdle);
    this.#sessions.set(id, session);
    // Only a task that is known to be up can be found to be down.
    this.cluster
      .find(session.forTask ?? '')
      ?.reach()
      .catch(() => {});
    return session;
  }

  /** A session for one request. It has no id, and its caller closes it. */
  openThrowaway(log: Logger, isBrief = false): Session {
    return this.#newSession('', {}, isBrief ? 'brief' : 'sessionless', log);
  }

  /** Finding a session counts as using it. */
  session(id: string): Session {
    const session = this.#sessions.get(id);
    if (!session) throw this.#whyMissing(id);
    session.touch();
    return session;
  }

  closeSession(session: Session, reason: keyof typeof closings = 'SESSION_CLOSED'): void {
    this.#sessions.delete(session.id);
    this.#ended.set(session.id, reason);
    session.log.info({ reason }, 'session closed');
    session.close(this.#whyMissing(session.id));
  }

  close(): void {
    const reason = new EagerError('UNAVAILABLE', 'The server is shutting down.');
    for (const session of this.#sessions.values()) session.close(reason);
    this.#sessions.clear();
    this.engines.close();
    this.functions.close();
    for (const { engines } of this.#gpus) engines.close();
  }

  #newSession(id: string, given: SessionOptions, purpose: Purpose, log: Logger, onIdle?: () => void): Session {
    const options = { ...given, idleSeconds: given.idleSeconds ?? this.options.idleSeconds };
    const defaults = this.options.clustering;
    const clustering = {
      clustering: given.clustering ?? defaults.clustering,
      minimumClusterSize: given.minimumClusterSize ?? defaults.minimumClusterSize,
      constantFolding: given.constantFolding ?? defaults.constantFolding,
    };
    const devices = cpuDevicesFor(this.cluster.name, this.engines, purpose, options, clusteringOf(clustering));
    devices.push(...this.#gpus.map((gpu) => new GpuDevice(gpu, purpose, clusteringOf(clustering))));
    try {
      return new Session({ id, options, clustering, devices, tenant: this, log, onIdle });
    } catch (error) {
      for (const device of devices) device.close();
      throw error;
    }
  }

  #whyMissing(id: string): EagerError {
    const reason = this.#ended.get(id);
    if (reason) return new EagerError('NOT_FOUND', closings[reason], { reason });
    const origin = originOf(id);
    if (origin?.task === this.cluster.name && origin.incarnation !== this.cluster.incarnation) {
      return new EagerError('NOT_FOUND', 'The session was lost when the server restarted.', {
        reason: 'SERVER_RESTARTED',
      });
    }
    return new EagerError('NOT_FOUND', `There is no session ${quote(id)}.`, { reason: 'SESSION_UNKNOWN' });
  }
}
