import { once } from 'node:events';
import { connect, createServer } from 'node:net';

/** A TCP proxy on loopback, in front of a server that the test started. */
export async function faultyProxy(t, port) {
  const links = new Set();
  const proxy = {
    port,
    connections: 0,
    cuts: 0,
    /** For each new connection: how many bytes pass `up` and `down` before it is cut, and whether the server is told. */
    plan: () => ({}),
    /** While it is set, every request gets this `{status, headers}` and a page of HTML. */
    refusal: undefined,
    /** Cuts the connections that are open. */
    cut: () => links.forEach((link) => link.cut()),
    /** Leaves them open, and passes nothing more in the given directions. */
    mute: (directions = ['up', 'down']) => links.forEach(({ muted }) => directions.forEach((each) => muted.add(each))),
  };
  const sockets = new Set();
  const track = (socket) => {
    sockets.add(socket);
    return socket
      .setNoDelay()
      .on('error', () => {})
      .on('close', () => sockets.delete(socket));
  };

  const listener = createServer((caller) => {
    track(caller);
    proxy.connections++;
    if (proxy.refusal) return refuse(caller, proxy.refusal);
    const server = track(connect(proxy.port, '127.0.0.1'));
    const { isSilent, ...left } = { up: Infinity, down: Infinity, ...proxy.plan() };
    const muted = new Set();
    const link = {
      muted,
      cut() {
        if (!links.delete(link)) return;
        proxy.cuts++;
        muted.add('up').add('down');
        for (const socket of isSilent ? [caller] : [caller, server]) socket.destroySoon();
      },
    };
    links.add(link);
    for (const [direction, from, to] of [
      ['up', caller, server],
      ['down', server, caller],
    ]) {
      from.on('data', (chunk) => {
        if (muted.has(direction)) return;
        to.write(chunk.subarray(0, left[direction]));
        if ((left[direction] -= chunk.length) <= 0) link.cut();
      });
      from.on('close', () => muted.has(direction) || (links.delete(link), to.destroySoon()));
    }
  });
  await once(listener.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => {
    listener.close();
    for (const socket of sockets) socket.destroy();
  });
  return Object.assign(proxy, { url: `http://127.0.0.1:${listener.address().port}` });
}

function refuse(caller, { status, headers = {} }) {
  const page = '<html>No upstream</html>';
  const lines = Object.entries({ ...headers, 'content-length': page.length, connection: 'close' });
  const head = lines.map(([name, value]) => `${name}: ${value}\r\n`).join('');
  caller.once('data', () => caller.end(`HTTP/1.1 ${status} Refused\r\n${head}\r\n${page}`));
}
