/** What callers were told of a tenant's shared variable and shared queue, against what the server has. */
import { Finding } from './findings.js';

/** Each caller adds to an element of its own, so the variable tells whose update was lost or repeated. */
export class Ledger {
  #accounts = [];

  constructor(size) {
    this.size = size;
  }

  open() {
    const account = { index: this.#accounts.length, total: 0, updates: 0, inFlight: 0 };
    if (this.#accounts.push(account) > this.size) throw new Error('The ledger is full.');
    return account;
  }

  /** An update that fails must have no effect. One whose caller vanishes never settles, and so stays in flight. */
  async add(account, amount, update) {
    account.inFlight = amount;
    await update().finally(() => (account.inFlight = 0));
    account.total += amount;
    account.updates++;
  }

  expect({ index, total, inFlight }, found) {
    if (found === total || found === total + inFlight) return;
    const doubt = inFlight ? `, and ${inFlight} more were in flight` : '';
    throw new Finding('lost or repeated updates', `Element ${index} is ${found}, but ${total} were added${doubt}.`);
  }

  audit(values) {
    for (const [index, found] of values.entries())
      this.expect(this.#accounts[index] ?? { index, total: 0, inFlight: 0 }, found);
  }

  get figures() {
    return {
      updates: this.#accounts.reduce((sum, { updates }) => sum + updates, 0),
      updatesInDoubt: this.#accounts.filter(({ inFlight }) => inFlight).length,
    };
  }
}

/** Each element is a new number, with its negative. */
export class QueueRecord {
  #made = 0;
  #seen = 0;
  /** By the elements that may be in the queue, whether their enqueue was acknowledged. */
  #outstanding = new Map();
  /** The dequeues that took an element, or may have, which nobody saw. */
  #unseen = 0;

  async enqueue(send) {
    const element = ++this.#made;
    this.#outstanding.set(element, false);
    try {
      await send([element, -element]);
    } catch (error) {
      if (this.#outstanding.delete(element)) throw error;
      throw new Finding('lost or repeated queue elements', `${element} was dequeued, though its enqueue failed.`);
    }
    if (this.#outstanding.has(element)) this.#outstanding.set(element, true);
  }

  /** A `take` that fails must leave the element in the queue. If only `read` does, the element was lost with its engine. */
  async dequeue(take, read = (taken) => taken) {
    this.#unseen++;
    const taken = await take().catch((error) => {
      this.#unseen--;
      throw error;
    });
    const [element, negated] = await read(taken);
    this.#unseen--;
    this.#seen++;
    if (negated === -element && this.#outstanding.delete(element)) return;
    throw new Finding('lost or repeated queue elements', `${element} and ${negated} were not in the queue.`);
  }

  /** For a queue that has been emptied. */
  audit() {
    const missing = [...this.#outstanding.values()].filter(Boolean).length;
    if (missing <= this.#unseen) return;
    const message = `${missing} elements are missing, and only ${this.#unseen} dequeues were interrupted.`;
    throw new Finding('lost or repeated queue elements', message);
  }

  get figures() {
    return { elements: this.#seen, elementsInDoubt: this.#unseen };
  }
}
