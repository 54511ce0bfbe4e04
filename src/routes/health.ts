import { z } from 'zod';
import { EagerError } from '../protocol/errors.js';
import type { Tenant } from '../runtime/tenant.js';
import type { Route } from './route.js';

const healthy = z.object({ status: z.literal('ok') }).meta({ id: 'Health' });

export function checkReady(tenant: Tenant): void {
  if (!tenant.engines.ready) throw new EagerError('UNAVAILABLE', 'No engine has started yet.');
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
    summary: 'Answers 200 once ops can run',
    open: true,
    replies: { 200: healthy },
    handle({ tenant }) {
      checkReady(tenant);
      return { status: 'ok' };
    },
  },
];
