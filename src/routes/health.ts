import { z } from 'zod';
import { EagerError } from '../protocol/errors.js';
import { refusal } from '../runtime/draining.js';
import type { Route, ServerState } from './route.js';

const healthy = z.object({ status: z.literal('ok') }).meta({ id: 'Health' });

export function checkReady(server: ServerState): void {
  if (server.isStopping) throw refusal;
  if (!server.ready) throw new EagerError('UNAVAILABLE', 'Engines are failing to start.');
}

export const healthRoutes: Route[] = [
  {
    method: 'GET',
    path: '/healthz',
    operationId: 'checkHealth',
    summary: 'Answers while the server is up',
    open: true,
    replies: { 200: healthy },
    handle: () => ({ status: 'ok' }),
  },
  {
    method: 'GET',
    path: '/readyz',
    operationId: 'checkReadiness',
    summary: 'Answers 200 while ops can run, and until the server begins to shut down',
    open: true,
    replies: { 200: healthy },
    handle({ server }) {
      checkReady(server);
      return { status: 'ok' };
    },
  },
];
