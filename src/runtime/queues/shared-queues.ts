/** Shared queues' elements. They live in the server, and so outlive any session and any engine. */
import { EagerError, quote } from '../../protocol/errors.js';
import type { Limits } from '../../protocol/limits.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { Quota } from '../quota.js';
import { SharedObjects, unknownShared } from '../shared-objects.js';
import type { Wait } from './blocking.js';
import { Channel } from './channel.js';
import { chargeFor } from './charge.js';

export class SharedElements {
  readonly channel: Channel<HostTensor[]>;
  bytes = 0;

  constructor(
    readonly name: string,
    capacity: number,
    private readonly quota: Quota,
  ) {
    this.channel = new Channel(capacity);
  }

  async put(element: HostTensor[], wait: Wait, front: boolean): Promise<void> {
    const admit = (): HostTensor[] => {
      this.quota.check(chargeFor(element), front);
      return this.#count(element, 1);
    };
    if (!front || this.channel.ending) await this.channel.put(wait, admit);
    else this.channel.insert(admit(), true);
  }

  async take(wait: Wait): Promise<HostTensor[]> {
    return this.#count(await this.channel.take(wait), -1);
  }

  giveBack(element: HostTensor[]): void {
    if (!this.channel.ending) this.channel.insert(this.#count(element, 1), true);
  }

  end(): void {
    for (const element of this.channel.end(unknownShared('queue', this.name))) this.#count(element, -1);
  }

  #count(element: HostTensor[], sign: 1 | -1): HostTensor[] {
    const bytes = sign * chargeFor(element);
    this.bytes += bytes;
    this.quota.add(bytes);
    return element;
  }
}

/** A tenant's shared queues on this task, by name. */
export class SharedQueues extends SharedObjects<SharedElements> {
  readonly #quota: Quota;

  constructor(limits: Limits, tenant: Quota) {
    super('queue', limits);
    this.#quota = new Quota(limits.sharedBytes, 'Shared queues', '--max-shared-bytes', tenant);
  }

  /** Makes it if it is not there, and there is a capacity to make it with. */
  attach(name: string, capacity: number | null | undefined): SharedElements {
    if (capacity != null && !this.find(name)) this.add(new SharedElements(name, capacity, this.#quota));
    const queue = this.get(name);
    const own = queue.channel.capacity;
    if ((capacity ?? own) === own) return queue;
    throw new EagerError(
      'FAILED_PRECONDITION',
      `The shared queue ${quote(name)} has the capacity ${own}, not ${capacity}.`,
    );
  }

  delete(name: string): void {
    this.take(name).end();
  }
}
