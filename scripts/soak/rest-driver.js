/** The soak's work, over plain REST. */
import {
  assign,
  dequeue,
  enqueue,
  gradient,
  op,
  put,
  queue,
  read,
  release,
  tape,
  traced,
  variable,
} from '../../test/support.js';
import { chain, sgd, width } from './expected.js';
import { Rest } from './rest.js';
import { valuesOf } from './tenant.js';

const attachLedger = variable('$ledger', null, { shared: 'ledger' });
const attachQueue = queue('$queue', null, { shared: 'queue' });
const sync = { type: 'sync' };
const raw = 'application/octet-stream';

/** Inside a trace, names end with it anyway. */
const stepCommands = (target, sign) => [
  tape(`${sign}tape`),
  op('Sub', ['model/weights', target], [`${sign}distance`]),
  op('ReduceSumSquare', [`${sign}distance`], [`${sign}squares`]),
  op('Mul', [`${sign}squares`, 0.5], [`${sign}loss`]),
  gradient(`${sign}tape`, [`${sign}loss`], ['model/weights'], { outputs: [`${sign}slope`] }),
  {
    type: 'optimizer.step',
    kind: 'sgd',
    variables: ['model/weights'],
    gradients: [`${sign}slope`],
    state: 'model/sgd/',
    ...sgd,
  },
];

export class RestDriver {
  static transport = 'REST';
  #rest;
  #path;

  async open(url, token, options) {
    this.#rest = new Rest(url, token);
    const { id } = await this.#rest.call('POST', '/v1/sessions', options);
    this.#path = `/v1/sessions/${id}`;
    return id;
  }

  describe() {
    return this.#rest.call('GET', this.#path);
  }

  async close() {
    await this.#rest.call('DELETE', this.#path).catch((error) => {
      // The reply to the first try was lost.
      if (error.reason !== 'SESSION_CLOSED') throw error;
    });
  }

  async abandon() {
    this.#rest.isAbandoned = true;
  }

  async build(weights) {
    await this.#run(
      { type: 'executor.clear' },
      { type: 'trace.abort' },
      release('model/weights', 'model/sgd/model/weights.momentum', 'step', 'large', 'sum'),
      variable('model/weights', [...weights]),
      traced('step', { target: ['float32', width] }, stepCommands('target', ''), 'loss'),
      sync,
    );
  }

  chain(start, other) {
    const links = chain.map(({ op: name, isBinary }) =>
      op(name, isBinary ? ['$value', '$other'] : ['$value'], ['$value'], { replace: true }),
    );
    return this.#values(put('$value', [...start]), put('$other', [...other]), links, read('$value'));
  }

  async profiled(work) {
    await this.#run({ type: 'profile.start' }, sync);
    const stop = () => this.#run({ type: 'profile.stop' });
    await work().catch(async (error) => {
      await stop().catch(() => {});
      throw error;
    });
    return (await stop()).otherData;
  }

  /** It needs no session, and so runs on the tenant's sessionless engines. */
  async gradient(x, y) {
    const commands = [
      put('x', [...x]),
      tape('tape', ['x']),
      op('Mul', ['x', 'x'], ['square']),
      op('Mul', ['x', [...y]], ['product']),
      op('Mul', ['product', 'square'], ['cubic']),
      gradient('tape', ['cubic'], ['x'], { fetch: true }),
    ];
    return valuesOf(await this.#rest.run('/v1/run', commands));
  }

  step(target) {
    return this.#values(stepCommands([...target], '$'), read('model/weights'));
  }

  tracedStep(target) {
    const call = { type: 'call', function: 'step', inputs: [[...target]], outputs: ['$loss'] };
    return this.#values(call, read('model/weights'));
  }

  async served(row) {
    const inputs = [{ name: 'x', datatype: 'FP32', shape: [1, width], data: [...row] }];
    return valuesOf(await this.#rest.call('POST', '/v2/models/affine/infer', { inputs }));
  }

  async large(input, addend) {
    const tensors = `${this.#path}/tensors`;
    // With `replace`, an upload can be sent twice.
    const query = `dtype=float32&shape=${input.length}&replace=true`;
    await this.#rest.call('PUT', `${tensors}/large?${query}`, Buffer.from(input.buffer), { 'content-type': raw });
    await this.#run(op('Add', ['large', addend], ['sum']));
    const bytes = await this.#rest.call('GET', `${tensors}/sum`, undefined, { accept: raw });
    await this.#run(release('large', 'sum'), sync);
    return new Float32Array(new Uint8Array(bytes).buffer);
  }

  save(uri) {
    return this.#run({ type: 'checkpoint.save', uri, prefix: 'model/' }, sync);
  }

  restore(uri) {
    return this.#values({ type: 'checkpoint.restore', uri, prefix: 'model/' }, read('model/weights'));
  }

  handOver(input) {
    return this.#values(
      queue('$pipe', 1),
      op('Neg', [[...input]], ['$negated']),
      enqueue('$pipe', ['$negated']),
      dequeue('$pipe', null, { fetch: true }),
    );
  }

  enqueue(element) {
    return this.#run(attachQueue, enqueue('$queue', element), sync);
  }

  async dequeue() {
    const element = await this.#values(attachQueue, dequeue('$queue', null, { fetch: true }));
    return () => element;
  }

  add(way, { index, size, amount }) {
    const spread = (value) => op('Pad', [{ dtype: 'float64', data: [value] }, [index, size - index - 1]], ['$change']);
    const step = { type: 'optimizer.step', kind: 'sgd', variables: ['$ledger'], gradients: ['$change'] };
    const commands = {
      row: [assign('$ledger', [amount], 'add', { indices: [index] })],
      whole: [spread(amount), assign('$ledger', '$change', 'add')],
      step: [spread(-amount), { ...step, learningRate: 1 }],
    };
    return this.#run(attachLedger, commands[way], sync);
  }

  async balance(index) {
    return (await this.#values(attachLedger, op('Gather', ['$ledger', index], null, { fetch: true })))[0];
  }

  #run(...commands) {
    return this.#rest.run(`${this.#path}/commands`, ...commands);
  }

  async #values(...commands) {
    return valuesOf(await this.#run(...commands));
  }
}
