import { request } from 'node:http';
import { buffer } from 'node:stream/consumers';

/** The tests make tens of thousands of requests, and with `fetch` that would take a third of their time. */
export async function send(url, { method, headers, body, signal }) {
  const length = body === undefined ? {} : { 'content-length': Buffer.byteLength(body) };
  const response = await new Promise((resolve, reject) =>
    request(url, { method, headers: { ...length, ...headers }, signal }, resolve)
      .on('error', reject)
      .end(body),
  );
  return {
    status: response.statusCode,
    headers: new Map(Object.entries(response.headers)),
    bytes: await buffer(response),
  };
}
