import { stringifyJson } from '../dist/protocol/json-output.js';
import { send } from '../test/http.js';

/** The server's own error, with its `code` and `reason`. */
export class Refusal extends Error {}

/** Gives a function that sends JSON to a path of the server, and gives the reply's JSON or throws a `Refusal`. */
export function requester(url, token) {
  const headers = token ? { authorization: `Bearer ${token}` } : {};
  return async (path, body, method = 'POST') => {
    const { bytes } = await send(url + path, { method, headers, body: body && stringifyJson(body) });
    const reply = JSON.parse(bytes);
    if (reply.error) throw Object.assign(new Refusal(), reply.error);
    return reply;
  };
}
