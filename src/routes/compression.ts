/** gzip and deflate, for the bodies of a route that takes them. */
import { promisify } from 'node:util';
import { constants, createUnzip, deflate, gzip } from 'node:zlib';
import Negotiator from 'negotiator';
import { EagerError, exhausted, invalid, quote } from '../protocol/errors.js';
import type { Call } from './route.js';

const compressors = { gzip: promisify(gzip), deflate: promisify(deflate) };
const codings = Object.keys(compressors) as (keyof typeof compressors)[];
const chunkSize = 256 * 1024;

/** The request's body as it was before it was compressed. Inflation stops at `limit`, which `flag` sets. */
export async function inflatedBody({ request }: Call, limit: number, flag: string): Promise<Buffer> {
  const { headers, body = Buffer.alloc(0) } = request;
  const coding = headers['content-encoding']?.toLowerCase() || 'identity';
  const tooLarge = (): Error => exhausted(`The body holds more than ${limit} bytes (${flag}).`);
  if (coding === 'identity') {
    if (body.length > limit) throw tooLarge();
    return body;
  }
  if (!Object.hasOwn(compressors, coding)) {
    throw invalid(`The Content-Encoding may be ${codings.join(' or ')}, not ${quote(coding)}.`);
  }
  try {
    const chunks: Buffer[] = [];
    let length = 0;
    for await (const chunk of createUnzip({ chunkSize }).end(body) as AsyncIterable<Buffer>) {
      if ((length += chunk.length) > limit) throw tooLarge();
      request.admission?.ticket.grow(chunk.length);
      chunks.push(chunk);
    }
    return Buffer.concat(chunks, length);
  } catch (error) {
    throw error instanceof EagerError
      ? error
      : invalid(`The body is not valid ${coding}: ${(error as Error).message}.`);
  }
}

/**
 * Compresses a reply for a caller that asks for one coding. Many HTTP libraries offer several out of habit, and on a
 * tensor that would cost their users more time than it saves.
 */
export async function compressedReply({ request, reply }: Call, body: Buffer): Promise<Buffer> {
  reply.header('vary', 'Accept-Encoding, Origin');
  if (!request.headers['accept-encoding']) return body;
  const negotiator = new Negotiator(request);
  const [coding, another] = negotiator.encodings(codings) as typeof codings;
  if (!coding || (another && negotiator.encoding(['identity']))) return body;
  reply.header('content-encoding', coding);
  return compressors[coding](body, { level: constants.Z_BEST_SPEED });
}
