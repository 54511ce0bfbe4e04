/** The tensors that this task's devices have sent, and that nobody has received yet. */
import { getOrInsert } from '../../protocol/maps.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { Quota } from '../quota.js';
import type { Wait } from './blocking.js';
import { Channel } from './channel.js';
import { chargeFor } from './charge.js';

interface Parcel {
  readonly value: HostTensor;
  readonly charge: number;
  readonly expiry: NodeJS.Timeout;
}

export class Rendezvous {
  readonly #channels = new Map<string, Channel<Parcel>>();
  readonly #quota: Quota;

  constructor(
    limitBytes: number,
    private readonly unclaimedSeconds: number,
    tenant: Quota,
  ) {
    this.#quota = new Quota(limitBytes, 'Tensors that were sent and not yet received', '--max-unclaimed-bytes', tenant);
  }

  send(key: string, value: HostTensor, front: boolean): void {
    this.#quota.check(chargeFor([value]), front);
    this.keep(key, value, front);
  }

  /** As `send`, whatever the quota. */
  keep(key: string, value: HostTensor, front: boolean): void {
    const channel = this.#channelFor(key);
    const expire = (): void => {
      channel.remove(parcel);
      this.#quota.add(-parcel.charge);
      this.#tidy(key);
    };
    const parcel = {
      value,
      charge: chargeFor([value]),
      expiry: setTimeout(expire, this.unclaimedSeconds * 1000).unref(),
    };
    this.#quota.add(parcel.charge);
    channel.insert(parcel, front);
  }

  async receive(key: string, wait: Wait): Promise<HostTensor> {
    try {
      const { value, charge, expiry } = await this.#channelFor(key).take(wait);
      clearTimeout(expiry);
      this.#quota.add(-charge);
      return value;
    } finally {
      this.#tidy(key);
    }
  }

  #channelFor(key: string): Channel<Parcel> {
    return getOrInsert(this.#channels, key, () => new Channel(Infinity));
  }

  #tidy(key: string): void {
    if (this.#channels.get(key)?.isUnused) this.#channels.delete(key);
  }
}
