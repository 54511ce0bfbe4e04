import type { Route } from './route.js';

export const metricsPath = '/metrics';

export const metricsRoutes: Route[] = [
  {
    method: 'GET',
    path: metricsPath,
    operationId: 'getMetrics',
    summary: "This task's metrics, in Prometheus's text format. A tenant's token shows only that tenant's",
    quiet: true,
    binaryTypes: ['text/plain'],
    replies: { 200: undefined },
    async handle({ server, tenant, reply }) {
      const text = await server.metrics(tenant);
      reply.type('text/plain; version=0.0.4; charset=utf-8');
      return Buffer.from(text);
    },
  },
];
