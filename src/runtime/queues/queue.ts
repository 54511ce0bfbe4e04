/** A session's name for a queue: its own, a shared one on its task, or a shared one on another. */
import { EagerError } from '../../protocol/errors.js';
import { forward, operandOn } from '../cluster/forward.js';
import type { Attachment } from '../cluster/homes.js';
import type { RemoteDevice } from '../cluster/remote-device.js';
import type { Context } from '../commands/context.js';
import { allOnServer, type Given } from '../commands/given.js';
import { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import type { Target } from '../placement/placement.js';
import { onLoan, waitUpTo } from './blocking.js';
import { Channel } from './channel.js';
import { collect } from './collect.js';
import type { SharedElements } from './shared-queues.js';

export interface Patience {
  readonly timeoutMs?: number | null | undefined;
  readonly front?: boolean | null | undefined;
}

const forRoom = (context: Context, { timeoutMs }: Patience) => waitUpTo(context, timeoutMs, 'The queue stayed full');
const forElement = (context: Context, { timeoutMs }: Patience) =>
  waitUpTo(context, timeoutMs, 'The queue stayed empty');

/** Its methods are called once everything before their command has succeeded. */
export abstract class Queue {
  static readonly noun = 'a queue';

  /** `target` is where dequeued tensors go, if it has a say in that. */
  constructor(readonly target: Target | undefined) {}

  abstract enqueue(context: Context, values: readonly Given[], patience: Patience): Promise<void>;
  /** The element goes back to the front unless the command succeeds. */
  abstract dequeue(context: Context, patience: Patience): Promise<readonly Given[]>;
  abstract close(context: Context): Promise<unknown> | void;
  abstract claim(): void;
  abstract release(): void;
}

/** It holds handles, so no bytes move. */
export class PrivateQueue extends Queue {
  readonly #channel: Channel<readonly Handle[]>;
  #references = 1;

  constructor(capacity: number, target: Target | undefined) {
    super(target);
    this.#channel = new Channel(capacity);
  }

  async enqueue(context: Context, values: readonly Given[], patience: Patience): Promise<void> {
    const emitter = new EagerEmitter(context, { target: this.target, tapes: [] });
    const handles = values.map((value) => emitter.resident(value));
    await context.catchUp();
    await context.untilOperandsReady();
    const lost = handles.find(({ failure }) => failure)?.failure;
    if (lost) throw lost.within('An input had already failed');
    const make = () => handles.map((handle) => handle.pin());
    if (patience.front) this.#channel.insert(make(), true);
    else await this.#channel.put(forRoom(context, patience), make);
  }

  async dequeue(context: Context, patience: Patience): Promise<readonly Handle[]> {
    const channel = this.#channel;
    const element = await channel.take(forElement(context, patience));
    // One that was lost with its engine would fail every later dequeue too.
    const isWhole = (): boolean => !channel.ending && !element.some(({ failure }) => failure);
    const commit = (): void => unpin(element);
    onLoan(context, { commit, undo: () => (isWhole() ? channel.insert(element, true) : commit()) });
    return element;
  }

  close(): void {
    this.#channel.close();
  }

  claim(): void {
    this.#references++;
  }

  release(): void {
    if (--this.#references === 0)
      this.#channel.end(new EagerError('NOT_FOUND', 'The queue was released.')).forEach(unpin);
  }
}

function unpin(element: readonly Handle[]): void {
  for (const handle of element) handle.unpin();
}

export class SharedQueue extends Queue {
  constructor(
    private readonly elements: SharedElements,
    target: Target | undefined,
  ) {
    super(target);
  }

  async enqueue(context: Context, values: readonly Given[], patience: Patience): Promise<void> {
    const element = await allOnServer(context, values);
    await this.elements.put(element, forRoom(context, patience), patience.front ?? false);
  }

  async dequeue(context: Context, patience: Patience): Promise<readonly Given[]> {
    const element = await this.elements.take(forElement(context, patience));
    onLoan(context, { commit() {}, undo: () => this.elements.giveBack(element) });
    return element;
  }

  close(): void {
    const { channel } = this.elements;
    if (channel.ending) throw channel.ending;
    channel.close();
  }

  /** The elements outlive its names. */
  claim(): void {}

  release(): void {}
}

export class RemoteQueue extends Queue {
  readonly #device: RemoteDevice;
  readonly #guests: readonly Attachment[];

  constructor(
    private readonly attachment: Attachment,
    target: Target | undefined,
  ) {
    super(target);
    this.#device = attachment.device;
    this.#guests = [attachment];
  }

  async enqueue(context: Context, values: readonly Given[], { timeoutMs, front }: Patience): Promise<void> {
    const inputs = values.map((value) => operandOn(context, this.#device, value));
    await forward(context, this.#device, this.#request('queue.enqueue', { inputs, timeoutMs, front }));
  }

  dequeue(context: Context, { timeoutMs }: Patience): Promise<readonly Given[]> {
    return collect(context, this.#device, this.#request('queue.dequeue', { timeoutMs }), (inputs) =>
      this.#request('queue.enqueue', { inputs, front: true }),
    );
  }

  close(context: Context): Promise<unknown> {
    return forward(context, this.#device, this.#request('queue.close', {}));
  }

  claim(): void {
    this.attachment.claim();
  }

  release(): void {
    this.attachment.release();
  }

  #request<const Type>(type: Type, fields: object) {
    return { type, guests: this.#guests, fields: ([queue]: string[]) => ({ queue, ...fields }) };
  }
}
