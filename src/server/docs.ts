import { readFile } from 'node:fs/promises';
import { fileURLToPath } from 'node:url';
import swagger from '@fastify/swagger';
import swaggerUi from '@fastify/swagger-ui';
import type { FastifyInstance } from 'fastify';

const path = fileURLToPath(new URL('../../openapi.yaml', import.meta.url));

/** Swagger UI's files come from its package, so the page needs no network. */
export async function mountDocs(app: FastifyInstance): Promise<void> {
  app.get('/openapi.yaml', async (_, reply) => reply.type('application/yaml').send(await readFile(path)));
  await app.register(swagger, { mode: 'static', specification: { path, baseDir: '' } });
  await app.register(swaggerUi, {
    routePrefix: '/docs',
    theme: { title: 'eagerd' },
    uiConfig: { layout: 'BaseLayout' },
  });
}
