/** Keeps an engine from making much more than the server knows of. Only the server can tell what a session has room for. */
import { EagerError, type ErrorBody } from '../../protocol/errors.js';
import type { Eventually } from '../eventually.js';
import type { Replier } from './replier.js';

/** Making this much takes a hundred times as long as asking does. */
const askedBytes = 32 * 2 ** 20;
/** How far smaller outputs may run ahead of a server that is busy. */
const unheardBytes = 64 * 2 ** 20;

export class Allowance {
  #unheard = 0;
  #onAnswer: ((refusal: ErrorBody | undefined) => void) | undefined;

  constructor(private readonly replier: Replier) {}

  get isSpent(): boolean {
    return this.#unheard > unheardBytes;
  }

  made(bytes: number): void {
    this.#unheard += bytes;
  }

  /** Call before the running step allocates its outputs. */
  reserve(bytes: number): Eventually<void> {
    if (bytes >= askedBytes) return this.#ask(bytes);
  }

  /** Resolves once the server has heard of every output so far, and so has cancelled whatever passed a limit. */
  renew(): Promise<void> {
    return this.#ask(0);
  }

  answered(refusal: ErrorBody | undefined): void {
    this.#onAnswer!(refusal);
  }

  #ask(bytes: number): Promise<void> {
    // What has been asked for is no news when it is made.
    this.#unheard = -bytes;
    this.replier.askForRoom(bytes);
    return new Promise((resolve, reject) => {
      this.#onAnswer = (refusal) => {
        if (!refusal) return resolve();
        this.#unheard = 0;
        reject(EagerError.fromBody(refusal));
      };
    });
  }
}
