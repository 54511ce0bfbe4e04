import { Readable } from 'node:stream';
import type { FastifyInstance } from 'fastify';
import { invalid } from '../protocol/errors.js';
import { stringifyJson } from '../protocol/json-output.js';
import { streamQuery } from '../protocol/streams.js';
import { validate } from '../protocol/validate.js';
import { readWholeFrames } from '../protocol/whole-frames.js';
import { clusterRoutes } from './cluster.js';
import { sessionOf } from './execute.js';
import { functionRoutes } from './functions.js';
import { healthRoutes } from './health.js';
import { idempotencyHooks } from './idempotency.js';
import { inferenceRoutes } from './inference.js';
import type { MeteredSocket } from './metered-socket.js';
import { metricsRoutes } from './metrics.js';
import { streamOf } from './named-streams.js';
import { queueRoutes } from './queues.js';
import type { Call, Route, ServerState } from './route.js';
import { sessionlessRoutes } from './sessionless.js';
import { sessionRoutes } from './sessions.js';
import { dropWhenSilent } from './silence.js';
import { tensorRoutes } from './tensors.js';
import { keepAliveMilliseconds } from './tunnel.js';
import { variableRoutes } from './variables.js';

export const routes: readonly Route[] = [
  ...sessionlessRoutes,
  ...clusterRoutes,
  ...sessionRoutes,
  ...tensorRoutes,
  ...variableRoutes,
  ...queueRoutes,
  ...functionRoutes,
  ...inferenceRoutes,
  ...healthRoutes,
  ...metricsRoutes,
];
export const streamPath = '/v1/sessions/:id/stream';

const queryOf = ({ query }: Call['request']) => validate(streamQuery, query, 'The query');

export function mountRoutes(app: FastifyInstance, server: ServerState): void {
  for (const route of routes) {
    app.route({
      method: route.method,
      url: route.path,
      config: { takes: route.takes, onChief: route.onChief, onHomeOf: route.onHomeOf },
      logLevel: (route.open ?? route.quiet) && 'warn',
      ...idempotencyHooks(route),
      async handler(request: Call['request'], reply) {
        const answer = await route.handle({ server, tenant: request.tenant, request, reply });
        if (answer instanceof Readable || answer instanceof Uint8Array) return answer;
        return reply.type('application/json').send(stringifyJson(answer));
      },
    });
  }

  app.route({
    method: 'GET',
    url: streamPath,
    // An unknown session or a wrong query is refused before the upgrade, while there is still a status to say it with.
    preHandler(request: Call['request'], _, done) {
      const session = sessionOf({ request });
      if (request.ws) streamOf(session, queryOf(request));
      done();
    },
    handler() {
      throw invalid('This route is a WebSocket. Ask for an upgrade.');
    },
    wsHandler(socket, request) {
      // Another task's sessions end when its heartbeats do.
      const { forTask, idleSeconds } = sessionOf({ request });
      if (forTask === undefined) dropWhenSilent(socket, request.raw.socket, idleSeconds);
      // A peer that vanished would otherwise keep its session for ever.
      request.raw.socket.setKeepAlive(true, keepAliveMilliseconds);
      const { jsonBytes, uploadBytes } = request.tenant.limits;
      const metered = socket as MeteredSocket;
      const isFromTask = forTask !== undefined && request.tenant.cluster.find(forTask) !== undefined;
      metered.meter(request.raw.socket, request.tenant.buffers, request.admission!.share, isFromTask);
      readWholeFrames(request.raw.socket, jsonBytes + uploadBytes, metered.heard);
      const query = queryOf(request);
      streamOf(sessionOf({ request }), query).attach(socket, query.heartbeatMs);
      request.log.info('stream opened');
    },
  });
}
