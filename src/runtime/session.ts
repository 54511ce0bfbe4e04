import type { Logger } from 'pino';
import type { DeviceKind } from '../plugin/index.js';
import { EagerError, exhausted, publicError } from '../protocol/errors.js';
import type { Limits } from '../protocol/limits.js';
import type { ClusteringOptions, SessionDescription, SessionOptions } from '../protocol/sessions.js';
import type { Files } from '../storage/files.js';
import type { Tape } from './autodiff/tape.js';
import type { Buffers } from './buffers.js';
import type { Cluster } from './cluster/cluster.js';
import { RemoteTasks } from './cluster/remote-tasks.js';
import type { Sources } from './cluster/sources.js';
import { CommandList, type ListObserver } from './command-list.js';
import type { CommandTally } from './command-tally.js';
import type { ListOptions } from './commands/context.js';
import { describeDevice, type Device, type Place } from './devices/device.js';
import { Draws } from './draws.js';
import { defaultInFlightLimit, Executor } from './executor.js';
import type { Namespace } from './names.js';
import type { ServedFunctions } from './serving/registry.js';
import { Placement } from './placement/placement.js';
import type { Profile } from './profile.js';
import type { Rendezvous } from './queues/rendezvous.js';
import type { SharedQueues } from './queues/shared-queues.js';
import { Quota } from './quota.js';
import { ownExecutor, Turns } from './turns.js';
import type { SharedVariables } from './variables/shared.js';

/** What a session uses of its tenant. */
export interface Surroundings {
  readonly cluster: Cluster;
  readonly deviceKinds: ReadonlyMap<string, DeviceKind>;
  readonly variables: SharedVariables;
  readonly queues: SharedQueues;
  readonly rendezvous: Rendezvous;
  readonly sources: Sources;
  readonly functions: ServedFunctions;
  readonly files: Files;
  readonly limits: Limits;
  readonly tally: CommandTally;
  readonly isDraining: boolean;
  /** Every session that is not closed, even one that has no id. */
  readonly liveSessions: Set<Session>;
  readonly quota: Quota;
  readonly buffers: Buffers;
  /** Only where there are other tenants. It charges for so many commands, and calls back when more may follow. */
  readonly pace: ((commands: number, goOn: () => void) => void) | undefined;
  /** The one that the list of devices gives. */
  incarnationOf(device: Place): string;
}

export interface SessionSetup {
  id: string;
  options: SessionOptions & { idleSeconds: number };
  /** With the server's defaults filled in. */
  clustering: ClusteringOptions;
  devices: readonly [Device, ...Device[]];
  tenant: Surroundings;
  log: Logger;
  onIdle?: () => void;
}

/** What a caller's commands share: names, an executor, devices and a lifetime. */
export class Session {
  readonly id: string;
  /** Those on its own task. */
  readonly devices: readonly [Device, ...Device[]];
  readonly remote: RemoteTasks;
  /** The task that opened it, to use this one's devices for a session of its own. */
  readonly forTask: string | undefined;
  readonly placement: Placement;
  readonly tenant: Surroundings;
  readonly limits: Limits;
  /** Its tensors on this task, and its functions. */
  readonly quota: Quota;
  readonly log: Logger;
  readonly namespace: Namespace = new Map();
  readonly tapes = new Set<Tape>();
  readonly turns = new Turns();
  readonly executor: Executor;
  readonly draws: Draws;
  profile: Profile | undefined;

  readonly #options: SessionSetup['options'];
  readonly #clustering: ClusteringOptions;
  readonly #lists = new Set<CommandList>();
  /** Open sockets, each with what to tell when the session closes. */
  readonly #holders = new Set<(reason: EagerError) => void>();
  readonly #cleanups: (() => void)[] = [];
  readonly #idleTimer: NodeJS.Timeout | undefined;
  readonly #onIdle: (() => void) | undefined;
  #closed: EagerError | undefined;
  #nameCount = 0;
  #functionBytes = 0;

  constructor({ id, options, clustering, devices, tenant, log, onIdle }: SessionSetup) {
    this.id = id;
    this.devices = devices;
    this.remote = new RemoteTasks(tenant.cluster, options);
    this.forTask = options.forTask ?? undefined;
    this.placement = new Placement(devices, this.remote, tenant.deviceKinds, options, log);
    this.tenant = tenant;
    this.limits = tenant.limits;
    this.quota = new Quota(this.limits.sessionBytes, 'A session', '--max-session-bytes', tenant.quota);
    for (const { incarnation } of devices) incarnation.quota = this.quota;
    this.#onIdle = onIdle;
    this.log = log;
    this.#options = options;
    this.#clustering = clustering;
    this.executor = this.newExecutor(options);
    this.draws = new Draws(options.seed ?? undefined);
    // Whatever keeps the session busy starts the timer again when it ends.
    const expire = (): void => void (this.#lists.size + this.#holders.size === 0 && onIdle?.());
    this.#idleTimer = onIdle && setTimeout(expire, options.idleSeconds * 1000).unref();
    tenant.liveSessions.add(this);
  }

  get functions(): ServedFunctions {
    return this.tenant.functions;
  }

  get files(): Files {
    return this.tenant.files;
  }

  get idleSeconds(): number {
    return this.#options.idleSeconds;
  }

  /** Those that are unfinished. */
  get lists(): ReadonlySet<CommandList> {
    return this.#lists;
  }

  get closed(): boolean {
    return this.#closed !== undefined;
  }

  readonly toPublicError = (error: unknown): EagerError =>
    publicError(error, (bug) => this.log.error({ err: bug }, 'command failed unexpectedly'));

  newExecutor({ async, inFlightLimit }: Pick<SessionOptions, 'async' | 'inFlightLimit'>): Executor {
    return new Executor(async ?? false, inFlightLimit ?? defaultInFlightLimit, this.toPublicError);
  }

  /** The weights of its functions are kept in the server. */
  countFunction(bytes: number): void {
    this.#functionBytes += bytes;
    this.quota.add(bytes);
  }

  /** A name for an output that the caller left unnamed. */
  freshName(): string {
    let name;
    do name = `_${++this.#nameCount}`;
    while (this.namespace.has(name));
    return name;
  }

  submit(inputs: readonly unknown[], options: ListOptions & ListObserver): CommandList {
    if (this.#closed) throw this.#closed;
    if (inputs.length > this.limits.commands) {
      throw exhausted(`A list may hold ${this.limits.commands} commands (--max-commands), not ${inputs.length}.`);
    }
    const list = new CommandList(this, inputs, options);
    this.#lists.add(list);
    void list.accept();
    return list;
  }

  finished(list: CommandList): void {
    this.#lists.delete(list);
    if (this.#lists.size === 0) this.touch();
  }

  isCongested(line: string): boolean {
    const executor = line === ownExecutor ? this.executor : this.namespace.get(line);
    const limit = executor instanceof Executor ? executor.inFlightLimit : defaultInFlightLimit;
    return this.turns.unsettled(line) > limit;
  }

  touch(): void {
    if (!this.#closed) this.#idleTimer?.refresh();
  }

  /** Keeps the session from expiring until the returned function is called. */
  hold(onClose: (reason: EagerError) => void): () => void {
    this.#holders.add(onClose);
    return () => {
      this.#holders.delete(onClose);
      this.touch();
      if (this.forTask !== undefined && this.#holders.size === 0 && !this.#closed) this.#onIdle?.();
    };
  }

  /** Unlike `hold`, it does not keep the session from expiring. */
  whenClosed(cleanup: () => void): void {
    this.#cleanups.push(cleanup);
  }

  describe(): SessionDescription {
    const { isolation, seed, idleSeconds } = this.#options;
    const devices = [...this.devices, ...(this.forTask === undefined ? this.remote.devices() : [])];
    const total = (key: 'tensors' | 'bytes') => devices.reduce((sum, { incarnation }) => sum + incarnation[key], 0);
    return {
      id: this.id,
      async: this.executor.async,
      inFlightLimit: this.executor.inFlightLimit,
      isolation: isolation ?? 'shared',
      seed: seed ?? undefined,
      idleSeconds,
      ...this.placement.settings,
      ...this.#clustering,
      names: [...this.namespace.keys()],
      tensors: total('tensors'),
      bytes: total('bytes') + this.#functionBytes,
      devices: [...devices.map(describeDevice), ...this.placement.describeCustom()],
    };
  }

  close(reason: EagerError): void {
    if (this.#closed) return;
    this.#closed = reason;
    this.tenant.liveSessions.delete(this);
    clearTimeout(this.#idleTimer);
    if (this.#lists.size > 0) {
      const cancelled = new EagerError('CANCELLED', reason.message, { reason: reason.reason });
      for (const list of [...this.#lists]) list.cancel(cancelled);
    }
    for (const resource of this.namespace.values()) resource.release();
    this.namespace.clear();
    this.executor.release();
    this.placement.close();
    for (const device of this.devices) device.close();
    this.remote.close();
    this.profile?.close();
    this.quota.close();
    for (const onClose of this.#holders) onClose(reason);
    for (const cleanup of this.#cleanups) cleanup();
  }
}
