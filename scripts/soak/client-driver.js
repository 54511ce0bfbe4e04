/** The soak's work, through the TypeScript client. */
import { connect, grad, jit } from 'eagerd/client';
import { chain, sgd, width } from './expected.js';

const values = async (tensor) => (await tensor.read()).data;

const halfSquaredDistance = ({ sub, mul, reduceSum }, weights, target) => {
  const distance = sub(weights, target);
  return mul(reduceSum(mul(distance, distance)), 0.5);
};

export class ClientDriver {
  static transport = 'client';
  #session;
  #weights;
  #optimizer;
  #tracedStep;

  async open(url, token, options) {
    this.#session = await connect(url, { ...options, token });
    return this.#session.id;
  }

  describe() {
    return this.#session.describe();
  }

  close() {
    return this.#session.close();
  }

  /** Only stops the client's reconnecting, since nothing reaches the server any more. */
  async abandon() {
    await this.#session?.close().catch(() => {});
  }

  async build(weights) {
    const session = this.#session;
    await session.clear();
    for (const held of [this.#tracedStep, this.#optimizer, this.#weights]) held?.release();
    this.#weights = session.variable(weights);
    this.#optimizer = session.sgd(this.#weights, sgd);
    this.#tracedStep = jit((scope, target) => this.#step(scope, target));
  }

  chain(start, other) {
    return this.#session.scope(({ op, tensor }) => {
      const second = tensor(other);
      const link = (last, { op: name, isBinary }) => {
        const [next] = op(name, isBinary ? [last, second] : [last]);
        last.release();
        return next;
      };
      return values(chain.reduce(link, tensor(start)));
    });
  }

  async profiled(work) {
    return (await this.#session.profile(work)).otherData;
  }

  gradient(x, y) {
    const cubic = ({ mul }, input) => mul(mul(input, y), mul(input, input));
    return this.#session.scope((scope) => values(grad(cubic)(scope, scope.tensor(x))));
  }

  step(target) {
    return this.#session.scope((scope) => {
      this.#step(scope, scope.tensor(target));
      return values(this.#weights);
    });
  }

  tracedStep(target) {
    this.#tracedStep(this.#session, target);
    return values(this.#weights);
  }

  served(row) {
    return this.#session.scope(async ({ call, findFunction, tensor }) => {
      const [output] = call(await findFunction('affine'), [tensor(row, { shape: [1, width] })]);
      return values(output);
    });
  }

  large(input, addend) {
    return this.#session.scope(({ add, tensor }) => values(add(tensor(input), addend)));
  }

  save(uri) {
    return this.#session.save(uri, { weights: this.#weights, optimizer: this.#optimizer });
  }

  async restore(uri) {
    await this.#session.restore(uri, { weights: this.#weights, optimizer: this.#optimizer });
    return values(this.#weights);
  }

  /** The dequeue starts first, and so blocks. */
  handOver(input) {
    return this.#session.scope(async ({ queue, dequeue, neg }) => {
      const pipe = queue({ capacity: 1 });
      const [[output]] = await Promise.all([dequeue(pipe), pipe.enqueue([neg(input)])]);
      return values(output);
    });
  }

  enqueue(element) {
    return this.#session.scope(({ attachQueue }) => attachQueue('queue').enqueue(element));
  }

  /** Gives a function that reads the element. */
  async dequeue() {
    const element = await this.#session.scope(({ attachQueue, dequeue }) => dequeue(attachQueue('queue')));
    return () => Promise.all(element.map((tensor) => tensor.item())).finally(() => element.forEach(release));
  }

  add(way, { index, size, amount }) {
    return this.#session.scope(async (scope) => {
      const ledger = scope.attach('ledger');
      const spread = (value) => scope.pad(scope.tensor([value], { dtype: 'float64' }), [index, size - index - 1]);
      if (way === 'row') ledger.assignAdd([amount], { rows: [index] });
      else if (way === 'whole') ledger.assignAdd(spread(amount));
      else scope.sgd(ledger, { learningRate: 1 }).step(spread(-amount));
      // This needs no engine, and so fails only if the update has.
      await ledger.describe();
    });
  }

  balance(index) {
    return this.#session.scope(({ attach, gather }) => gather(attach('ledger'), index).item());
  }

  #step(scope, target) {
    this.#optimizer.step(grad(halfSquaredDistance)(scope, this.#weights, target));
  }
}

const release = (tensor) => tensor.release();
