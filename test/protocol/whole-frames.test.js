import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import { setImmediate, setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { Sender } from 'ws';
import { readWholeFrames } from '../../dist/protocol/whole-frames.js';
import { eventually } from '../support.js';

/** With `isDirect` false, the receiver is a socket of some Node whose private parts have changed. */
async function pair(t, isDirect, limit) {
  const server = createServer().listen(0, '127.0.0.1');
  await once(server, 'listening');
  const sender = connect(server.address().port, '127.0.0.1').setNoDelay();
  const [receiver] = await once(server, 'connection');
  server.close();
  t.teardown(() => [sender, receiver].forEach((socket) => socket.on('error', () => {}).destroy()));
  sender.on('error', () => {});
  if (!isDirect) receiver._handle.useUserBuffer = undefined;
  readWholeFrames(receiver, limit);
  const chunks = [];
  receiver.on('data', (chunk) => chunks.push(chunk));
  return { sender, receiver, chunks };
}

const frame = (length, mask) => Sender.frame(randomBytes(length), { fin: true, opcode: 2, mask });
const lengthsOf = (chunks) => chunks.map(({ length }) => length);

t.test('this Node reads straight into the buffers', async (t) => {
  const { sender, receiver, chunks } = await pair(t, true);
  receiver.push = (chunk) => chunk && t.fail('a chunk was allocated');
  sender.write(Buffer.concat(frame(300_000, true)));
  await eventually(() => chunks.length === 2);
  t.strictSame(lengthsOf(chunks), [14, 300_000]);
});

for (const isDirect of [true, false]) {
  const how = isDirect ? 'read directly' : 'read in chunks';

  t.test(`${how}, frames keep their bytes, and a long payload has a buffer to itself`, async (t) => {
    const { sender, receiver, chunks } = await pair(t, isDirect);
    const lengths = [0, 1, 125, 126, 65_535, 65_536, 0, 1_000_003, 7];
    const frames = [true, false].flatMap((mask) => lengths.map((length) => frame(length, mask)));
    for (const [header, ...payload] of frames) {
      for (const byte of header) await setImmediate(sender.write(Buffer.of(byte)));
      sender.write(Buffer.concat(payload));
    }
    const all = Buffer.concat(frames.flat());
    sender.end(all);
    await once(receiver, 'end');
    t.ok(Buffer.concat(chunks).equals(Buffer.concat([all, all])));
    const own = chunks.filter(({ length, buffer }) => length === buffer.byteLength && length === 1_000_003);
    t.equal(own.length, 4);
  });

  t.test(`${how}, a frame past the limit gets no room of its length`, async (t) => {
    const { sender, receiver, chunks } = await pair(t, isDirect, 100_000);
    const all = Buffer.concat([...frame(150_000, false), ...frame(3, false)]);
    sender.end(all);
    await once(receiver, 'end');
    t.strictSame(lengthsOf(chunks), [10, 65_536, 65_536, 18_928, 5]);
    t.ok(Buffer.concat(chunks).equals(all));
  });

  t.test(`${how}, a paused socket stops reading, and loses nothing`, async (t) => {
    const { sender, receiver, chunks } = await pair(t, isDirect);
    receiver.pause();
    const all = Buffer.concat(Array.from({ length: 20 }, () => frame(100_000, false)).flat());
    sender.end(all);
    await eventually(() => receiver.readableLength > 0);
    await sleep(50);
    t.ok(receiver.bytesRead < 300_000, `${receiver.bytesRead} bytes were read`);
    await once(receiver.resume(), 'end');
    t.ok(Buffer.concat(chunks).equals(all));
  });

  t.test(`${how}, a paused socket notices that its peer has gone`, async (t) => {
    const { sender, receiver } = await pair(t, isDirect);
    await setImmediate();
    receiver.pause();
    sender.resetAndDestroy();
    t.match(await once(receiver, 'error'), [{ code: 'ECONNRESET' }]);
  });
}
