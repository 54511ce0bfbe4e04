/** Finds the task on which a shared variable or queue lives. No task keeps a directory, so none is needed for the others'. */
import { EagerError, quote } from '../../protocol/errors.js';
import type { Context } from '../commands/context.js';
import { taskOf } from '../devices/device-names.js';
import type { Device, Guest } from '../devices/device.js';
import type { Cluster } from './cluster.js';
import type { Peer } from './peer.js';
import type { RemoteDevice } from './remote-device.js';

export type SharedKind = 'variables' | 'queues';

/** What one task has of a kind, or of that name only. One that is silent is not waited for. */
export async function listOn<Item>(peer: Peer, kind: SharedKind, name?: string): Promise<Item[]> {
  if (peer.isSilent) throw peer.failure!;
  const query = name === undefined ? '' : `?${new URLSearchParams({ name }).toString()}`;
  return (await peer.ask<Record<SharedKind, Item[]>>('GET', `/v1/${kind}${query}`))[kind];
}

/** The other task that has the name. If none answers that it does, `doubt` is the failure of one that may have had it. */
export async function search(
  cluster: Cluster,
  kind: SharedKind,
  name: string,
): Promise<{ peer?: Peer; doubt?: EagerError }> {
  let doubt: EagerError | undefined;
  const asked = cluster.peers.map(async (peer) => {
    const found = await listOn(peer, kind, name).catch((error: EagerError) => {
      // A task that has never answered casts no doubt, unless it is the chief, where names live by default.
      if (peer.heard || peer.name === cluster.chief) doubt ??= error;
      return [];
    });
    return found.length > 0 ? peer : Promise.reject(new Error());
  });
  return Promise.any(asked).then(
    (peer) => ({ peer }),
    () => ({ doubt }),
  );
}

interface Wanted {
  readonly kind: SharedKind;
  readonly name: string;
  readonly device: string | null | undefined;
  readonly mayCreate: boolean;
}

/** A device of the task that has the name, or else of the one that is to have it. */
export async function homeOf(context: Context, { kind, name, device, mayCreate }: Wanted): Promise<Device> {
  const { placement, tenant, forTask } = context.session;
  const { cluster } = tenant;
  const asked = context.device(device);
  let task = cluster.name;
  if (!tenant[kind].find(name) && forTask === undefined && cluster.peers.length > 0) {
    const { peer, doubt } = await context.waitFor(search(cluster, kind, name));
    if (doubt && !mayCreate && device == null) throw doubt;
    task = peer?.name ?? (device == null ? cluster.chief : taskOf(asked));
  }
  return taskOf(asked) === task ? asked : placement.cpuOf(task);
}

/** A shared object that a session has attached to on another task. It outlasts a lost connection, but not a restart. */
export class Attachment implements Guest {
  readonly #incarnation: string | undefined;
  #references = 1;

  constructor(
    readonly device: RemoteDevice,
    private readonly noun: string,
    private readonly command: { type: string; shared: string; [field: string]: unknown },
  ) {
    this.#incarnation = device.task.session?.incarnation;
  }

  arrival(name: string, incarnation: string): Record<string, unknown> {
    if (incarnation === this.#incarnation) return { ...this.command, name, device: this.device.name };
    const lost = `The shared ${this.noun} ${quote(this.command.shared)} was lost when ${this.device.task.name} restarted.`;
    throw new EagerError('NOT_FOUND', lost, { reason: 'SERVER_RESTARTED' });
  }

  get isOver(): boolean {
    return this.#references === 0;
  }

  claim(): void {
    this.#references++;
  }

  release(): void {
    if (--this.#references === 0) this.device.task.session?.guests.dismiss(this);
  }
}
