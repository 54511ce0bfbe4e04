import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from 'eagerd/client';
import t from 'tap';
import { anyServer, M, threeByTwo } from '../support.js';
import { inScope, items } from './support.js';

const server = await anyServer(t);
const test = (name, body, options) => t.test(name, inScope(server, body, options));
const mismatch = { message: /MatMul.*\[3,2\]/ };

test('a variable is an operand, and a read is a snapshot', async (t, { variable, identity, mul }) => {
  const count = variable(1);
  const before = identity(count);
  count.assignAdd(4);
  const doubled = mul(count, 2);
  count.assignSub(before);
  t.strictSame(await items([before, doubled, count]), [1, 10, 4]);
  count.assign(doubled);
  t.equal(await count.item(), 10);
  count.release();
  t.throws(() => count.assign(1), /variable was released/);
});

test('its first value is values or a tensor', async (t, { variable, tensor }) => {
  t.strictSame(await variable(tensor(M)).toArray(), M);
  t.strictSame(await variable([1, 2, 3, 4], { shape: [2, 2] }).toArray(), M);
  t.strictSame(await variable(Int32Array.of(1, 2, 3, 4), { shape: [null, 2] }).toArray(), M);
  t.strictSame(await items([variable(1n), variable(0.1, { dtype: 'float64' }), variable('a')]), [1n, 0.1, 'a']);
  await t.rejects(variable(tensor(1), { dtype: 'int32' }).read(), /int32.*float32/);
});

test('rows are appended and changed', async (t, { variable }) => {
  const table = variable([], { shape: [null, 2] });
  table.append([0, 0]);
  table.append(M);
  table.assign([[7, 8]], { rows: [0] });
  table.assignAdd([[10, 10]], { rows: [2] });
  table.assignSub([[1, 1]], { rows: [1] });
  t.strictSame(await table.toArray(), [
    [7, 8],
    [0, 1],
    [13, 14],
  ]);
});

test('a shared variable outlives its sessions, and adds are atomic', async (t, { attach }) => {
  await t.rejects(attach('total').read(), { code: 'NOT_FOUND', message: /"total"/ });
  const addHundred = async () => {
    const session = await connect(server.url);
    const total = session.variable(0, { shared: 'total' });
    for (let step = 0; step < 100; step++) total.assignAdd(1);
    await session.sync();
    await session.close();
  };
  await Promise.all(Array.from({ length: 8 }, addHundred));
  t.equal(await attach('total').item(), 800);
  await t.rejects(attach('total', { dtype: 'int64' }).read(), { code: 'FAILED_PRECONDITION' });
});

test('a failed update is thrown once, by the next read or by sync', async (t, { variable }, session) => {
  const failure = { code: 'INVALID_ARGUMENT', message: /variable.assign.*\[3,2\]/ };
  const matrix = variable(M);
  matrix.assign(threeByTwo);
  await t.rejects(matrix.read(), failure);
  matrix.assign(threeByTwo);
  await sleep(20);
  await t.rejects(matrix.read(), failure, 'also by a read in a later list');
  t.strictSame(await matrix.toArray(), M);
  await t.resolves(session.sync());

  matrix.assign(threeByTwo);
  matrix.release();
  await t.rejects(session.sync(), failure);
  await t.resolves(session.sync());
});

const interruptions = {
  nothing() {},
  'a long run of ops': ({ neg }) => void Array.from({ length: 1200 }, () => neg(1)),
  'a large upload': ({ tensor }) => void tensor(new Float32Array(2 ** 16)),
  'another scope': (_, session) => void session.scope(({ neg }) => void neg(1)),
  'a tick': () => Promise.resolve(),
  'a long wait': () => sleep(50),
};

for (const async of [false, true]) {
  for (const [what, interrupt] of Object.entries(interruptions)) {
    test(
      `no update follows a failure and ${what} (async: ${async})`,
      async (t, { variable }, session) => {
        const [weight, count] = [variable(1), variable(0)];
        const step = (right) =>
          session.scope(async (scope) => {
            scope.matMul(M, right);
            const waiting = interrupt(scope, session);
            if (waiting) await waiting;
            weight.assignSub(scope.neg(1));
            count.assignAdd(1);
          });
        await step(threeByTwo);
        await t.rejects(weight.read(), mismatch);
        await t.rejects(session.sync(), mismatch);
        if (async) await session.clear();
        t.strictSame(await items([weight, count]), [1, 0]);
        await step(M);
        t.strictSame(await items([weight, count]), [2, 1], 'the next step goes ahead');
      },
      { async },
    );
  }
}

test("one scope's failure does not stop another's update", async (t, { variable }, session) => {
  const total = variable(0);
  const failing = session.scope(({ matMul }) => matMul(M, threeByTwo).read());
  session.scope(({ neg }) => total.assignSub(neg(1)));
  await t.rejects(failing, mismatch);
  t.equal(await total.item(), 1);
});

test('a scope updates again once a read has thrown its failure', async (t, { variable, matMul, neg }) => {
  const total = variable(0);
  await t.rejects(matMul(M, threeByTwo).read(), mismatch);
  total.assignSub(neg(1));
  total.assignAdd(1);
  t.equal(await total.item(), 2);
});
