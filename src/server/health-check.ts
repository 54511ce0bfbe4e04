/** A container's health check: exits with 0 if the server on this machine is ready, whether or not it speaks TLS. */
import { once } from 'node:events';
import { get, type IncomingMessage } from 'node:http';
import { get as getWithTls } from 'node:https';

// The certificate is for another name than this address, and nothing secret is sent.
const target = { host: '127.0.0.1', port: process.env.EAGERD_PORT ?? 8080, path: '/readyz', rejectUnauthorized: false };

async function isReady(ask: typeof getWithTls): Promise<boolean> {
  const [response] = (await once(ask(target), 'response')) as [IncomingMessage];
  return response.statusCode === 200;
}

const ready = await isReady(get)
  .catch(() => isReady(getWithTls))
  .catch(() => false);
process.exit(ready ? 0 : 1);
