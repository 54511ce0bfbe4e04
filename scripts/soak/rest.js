/** Plain REST, as a caller with no library would use it over a network that fails. */
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { send } from '../../test/http.js';

const brokenConnection = new Set(['ECONNRESET', 'EPIPE']);

export class Rest {
  retries = 0;
  isAbandoned = false;

  constructor(url, token) {
    this.url = url;
    this.token = token;
  }

  /** Gives the reply's JSON or bytes, or throws its error. Only a broken connection is tried again, a POST with the same key. */
  async call(method, path, body, headers) {
    const request = {
      method,
      headers: {
        authorization: `Bearer ${this.token}`,
        ...(method === 'POST' && { 'idempotency-key': randomUUID() }),
        ...headers,
      },
      body: body === undefined || body instanceof Uint8Array ? body : JSON.stringify(body),
    };
    const { headers: replyHeaders, bytes, status } = await this.#deliver(this.url + path, request);
    if (!replyHeaders.get('content-type')?.includes('json')) return bytes;
    const reply = JSON.parse(bytes);
    if (!reply.error) return reply;
    const error = typeof reply.error === 'string' ? { code: `HTTP ${status}`, message: reply.error } : reply.error;
    throw Object.assign(new Error(), error);
  }

  /** Gives the last command's result. */
  async run(path, ...commands) {
    return (await this.call('POST', path, { commands: commands.flat() })).results.at(-1);
  }

  async #deliver(url, request) {
    for (; ; this.retries++) {
      try {
        return await send(url, request);
      } catch (error) {
        if (this.isAbandoned || !brokenConnection.has(error.code)) throw error;
        await sleep(10);
      }
    }
  }
}
