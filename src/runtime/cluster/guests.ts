/** The functions, variables and queues that a session has under names of its own on another task. */
import { LRUCache } from 'lru-cache';
import { getOrInsert } from '../../protocol/maps.js';
import type { Guest } from '../devices/device.js';
import type { Model } from '../functions/model.js';
import { guestFor } from './step-commands.js';

const modelsKept = 128;

export interface Stay {
  readonly guest: Guest;
  readonly name: string;
  hasArrived: boolean;
  /** How many unanswered commands name it. */
  uses: number;
  isOver: boolean;
}

export class Guests {
  readonly #stays = new Map<Guest, Stay>();
  readonly #models = new LRUCache<Model, Guest>({
    max: modelsKept,
    dispose: (guest, model) => {
      model.caches.delete(this);
      this.dismiss(guest);
    },
  });
  #count = 0;

  constructor(private readonly release: (name: string) => void) {}

  of(model: Model): Guest {
    const guest = guestFor(model);
    this.#models.set(model, guest);
    model.caches.add(this);
    return guest;
  }

  /** One that comes back gets a new name, since the old one's release may still be on its way. */
  use(guest: Guest): Stay {
    const stay = getOrInsert(this.#stays, guest, () => ({
      guest,
      name: `g${++this.#count}`,
      hasArrived: false,
      uses: 0,
      isOver: false,
    }));
    stay.uses++;
    if (guest.isOver) this.dismiss(guest);
    return stay;
  }

  done(stay: Stay): void {
    if (--stay.uses === 0 && stay.isOver) this.release(stay.name);
  }

  dismiss(guest: Guest): void {
    const stay = this.#stays.get(guest);
    if (!stay) return;
    this.#stays.delete(guest);
    stay.isOver = true;
    if (stay.uses === 0) this.release(stay.name);
  }

  forget(model: Model): void {
    this.#models.delete(model);
  }

  close(): void {
    this.#models.clear();
  }
}
