import { Duplex } from 'node:stream';
import { setImmediate as nextTurn } from 'node:timers/promises';
import t from 'tap';
import { MeteredSocket } from '../../dist/routes/metered-socket.js';
import { Share, Shares } from '../../dist/routes/shares.js';
import { Buffers } from '../../dist/runtime/buffers.js';

t.test('a socket that is paused for its pongs is read again, though no drain is announced', async (t) => {
  // As under TLS, a write ends later, and the buffer is never full.
  const raw = new Duplex({
    writableHighWaterMark: 2 ** 20,
    read() {},
    writev: (_, done) => setImmediate(done),
  });
  const socket = new MeteredSocket(null, undefined, {});
  socket.setSocket(raw, Buffer.alloc(0), {});
  t.teardown(() => socket.terminate());
  socket.meter(raw, new Buffers(2 ** 30), new Share(new Shares(false)));
  for (let count = 0; count <= 2 ** 16; count++) socket.pong();
  t.ok(socket.isPaused);
  while (socket.bufferedAmount > 0) await nextTurn();
  t.notOk(socket.isPaused);
});
