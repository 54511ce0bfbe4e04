/** The other tasks, as one session sees them. */
import { EagerError } from '../../protocol/errors.js';
import { getOrInsert } from '../../protocol/maps.js';
import type { SessionOptions } from '../../protocol/sessions.js';
import { fits, type NameParts } from '../devices/device-names.js';
import type { Cluster } from './cluster.js';
import type { Peer } from './peer.js';
import { RemoteDevice } from './remote-device.js';
import { RemoteSession } from './remote-session.js';

export class RemoteTask {
  /** Opened when it is first needed, and again after it has been lost. */
  session: RemoteSession | undefined;
  readonly devices = new Map<string, RemoteDevice>();
  #engineFailures = 0;
  #isClosed = false;

  constructor(
    readonly name: string,
    private readonly cluster: Cluster,
    private readonly options: SessionOptions,
  ) {}

  /** Changes when one of its engines may have died, which is learnt from a heartbeat or from a command's error. */
  get era(): string {
    const devices = this.cluster.find(this.name)?.heard?.devices ?? [];
    return `${this.#engineFailures} ${devices.map(({ incarnation }) => incarnation).join()}`;
  }

  device(type: string, index: number): RemoteDevice {
    return getOrInsert(this.devices, `${type}:${index}`, () => new RemoteDevice(this, type, index));
  }

  connect(): RemoteSession {
    this.session ??= new RemoteSession(this.name, this.cluster, this.options, {
      engineDied: () => void this.#engineFailures++,
      lost: (cause) => {
        this.session = undefined;
        const failure = new EagerError('UNAVAILABLE', `The tensor was lost with its task. ${cause.message}`, {
          reason: 'TASK_UNAVAILABLE',
          retryable: false,
          cause,
        });
        for (const device of this.devices.values()) device.lose(failure);
      },
    });
    if (this.#isClosed) this.session.close();
    return this.session;
  }

  close(): void {
    this.#isClosed = true;
    this.session?.close();
  }
}

export class RemoteTasks {
  readonly #tasks = new Map<string, RemoteTask>();

  constructor(
    readonly cluster: Cluster,
    private readonly options: SessionOptions,
  ) {}

  task(name: string): RemoteTask {
    return getOrInsert(this.#tasks, name, () => new RemoteTask(name, this.cluster, this.options));
  }

  uses(task: string): boolean {
    return this.#tasks.get(task)?.session !== undefined;
  }

  /** The devices of the tasks that fit a name. A task that is down has them all the same, so that an error can say so. */
  devices({ type, index, ...wanted }: NameParts = {}): RemoteDevice[] {
    const peers = this.cluster.peers.filter(({ name }) => fits(wanted, name));
    return peers.flatMap((peer) => {
      const task = this.task(peer.name);
      const cpus = Array.from({ length: this.options.cpuDevices ?? 1 }, (_, at) => task.device('CPU', at));
      // Only the task can say whether it has a GPU.
      const gpus = peer.heard ? gpusOf(peer) : type === 'GPU' ? [Number(index ?? 0)] : [];
      return [...cpus, ...gpus.map((at) => task.device('GPU', at))];
    });
  }

  close(): void {
    for (const task of this.#tasks.values()) task.close();
  }
}

function gpusOf({ heard }: Peer): number[] {
  return heard!.devices.filter(({ type }) => type === 'GPU').map((_, index) => index);
}
