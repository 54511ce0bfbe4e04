/** The network between one caller and the server: a TCP proxy that can fail. */
import { once } from 'node:events';
import { connect, createServer } from 'node:net';

export class Link {
  #listener = createServer({ noDelay: true }, (near) => this.#join(near));
  #port;
  #pairs = new Set();
  /** The server's ends of connections that it has not been told are dead. */
  #halfOpen = new Set();
  #fault;
  #isDown = false;

  static async to(port) {
    const link = new Link();
    link.#port = port;
    await once(link.#listener.listen(0, '127.0.0.1'), 'listening');
    link.url = `http://127.0.0.1:${link.#listener.address().port}`;
    return link;
  }

  /** Whether it has a connection on which the server has yet to say anything. */
  get isConnecting() {
    return [...this.#pairs].some(({ far }) => far.bytesRead === 0);
  }

  get isFailing() {
    return this.#isDown || this.#fault !== undefined;
  }

  /**
   * Breaks every connection when bytes next travel in `direction`, "up" to the server or "down", so that work is always in
   * flight. Only a `share` of those bytes arrives. The server is not told of a silent break, and a final one is never mended.
   */
  fail({ direction, share, isSilent, isFinal }, onFailure) {
    this.#fault = { direction, share, isSilent, isFinal, onFailure };
  }

  /** Its half-open connections stay, for the server to find. */
  retire() {
    this.#listener.close();
    for (const { near } of this.#pairs) near.destroy();
  }

  close() {
    this.retire();
    for (const far of this.#halfOpen) far.destroy();
  }

  #join(near) {
    near.on('error', () => {});
    if (this.#isDown) return void near.destroy();
    const far = connect({ port: this.#port, host: '127.0.0.1', noDelay: true }).on('error', () => {});
    const pair = { near, far };
    this.#pairs.add(pair);
    far.on('close', () => this.#halfOpen.delete(far));
    for (const [direction, from, to] of [
      ['up', near, far],
      ['down', far, near],
    ]) {
      from.on('data', (bytes) => this.#pairs.has(pair) && this.#carry(direction, bytes, to));
      from.on('close', () => this.#pairs.delete(pair) && to.destroySoon());
    }
  }

  #carry(direction, bytes, to) {
    if (this.#fault?.direction !== direction) return void to.write(bytes);
    const { share, isSilent, isFinal, onFailure } = this.#fault;
    this.#fault = undefined;
    this.#isDown = isFinal;
    to.write(bytes.subarray(0, Math.floor(bytes.length * share)));
    onFailure();
    for (const { near, far } of this.#pairs) {
      near.destroySoon();
      if (isSilent) this.#halfOpen.add(far);
      else far.destroySoon();
    }
    this.#pairs.clear();
  }
}
