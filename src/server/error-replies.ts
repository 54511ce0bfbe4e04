/** Gives every failure the same body, whether it came from a command, a route or Fastify. */
import type { FastifyError, FastifyReply, FastifyRequest } from 'fastify';
import { EagerError, exhausted, httpStatuses, invalid, publicError, quote } from '../protocol/errors.js';
import { stringifyJson } from '../protocol/json-output.js';
import { ListFailure } from '../routes/execute.js';

function fromFastify(error: unknown, { method, routeOptions }: FastifyRequest): unknown {
  const { code, statusCode = 500, message } = error as Partial<FastifyError>;
  if (code === 'FST_ERR_CTP_BODY_TOO_LARGE') {
    const flag = method === 'PUT' ? '--max-upload-bytes' : '--max-json-bytes';
    return exhausted(`This route takes a body of ${routeOptions.bodyLimit} bytes at most (${flag}).`);
  }
  return statusCode < 500 ? invalid(`The request is malformed: ${quote(message)}.`) : error;
}

export function sendError(thrown: unknown, request: FastifyRequest, reply: FastifyReply): void {
  const results = thrown instanceof ListFailure ? thrown.results : undefined;
  const error = publicError(thrown instanceof ListFailure ? thrown.error : fromFastify(thrown, request), (bug) =>
    request.log.error({ err: bug }, 'request failed unexpectedly'),
  );
  if (error.code === 'UNAUTHENTICATED') reply.header('www-authenticate', 'Bearer');
  void reply
    .code(httpStatuses[error.code])
    .type('application/json')
    .send(stringifyJson({ error: error.toBody(results?.length), results }));
}

export function unknownRoute({ method, url }: FastifyRequest): never {
  throw new EagerError('NOT_FOUND', `There is no route ${method} ${quote(url.split('?')[0])}. /docs lists them.`);
}
