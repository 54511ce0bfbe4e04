import type { FastifyRequest } from 'fastify';
import { destination, pino, type Logger } from 'pino';

const requestLine = /"msg":"(incoming request|request completed)"}\n$/;

/**
 * Each write wakes whatever reads the log, so the two lines of every request wait for the end of the event loop's turn,
 * and are written together. Any other line is written at once, after those before it.
 */
export function createLog(level: string): Logger {
  const output = destination({ sync: true });
  let waiting = '';
  const flush = (): void => {
    if (waiting) output.write(waiting);
    waiting = '';
  };
  process.once('exit', flush);
  const write = (line: string): void => {
    const isFirst = waiting === '';
    waiting += line;
    if (!requestLine.test(line)) flush();
    else if (isFirst) setImmediate(flush);
  };
  return pino({ level, serializers: { req: describeRequest } }, { write });
}

/** The query is left out, because some callers put a token there. */
function describeRequest({ method, url, host, ip, socket }: FastifyRequest): object {
  return { method, url: url.split('?', 1)[0], host, remoteAddress: ip, remotePort: socket.remotePort };
}
