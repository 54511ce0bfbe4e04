/** The API's description, and Swagger UI for it. Its files come from a package, so the page needs no network. */
import { readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import type { FastifyInstance } from 'fastify';

const page = `<!doctype html>
<meta charset="utf-8">
<title>eagerd</title>
<link rel="icon" href="/docs/favicon-32x32.png">
<link rel="stylesheet" href="/docs/swagger-ui.css">
<div id="api"></div>
<script src="/docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({ url: '/openapi.yaml', dom_id: '#api', validatorUrl: null })</script>`;

const assets = {
  'favicon-32x32.png': 'image/png',
  'swagger-ui.css': 'text/css',
  'swagger-ui-bundle.js': 'text/javascript',
};

/** The package's own plugin would parse the description at every start, which is a quarter of the start's time. */
export function mountDocs(app: FastifyInstance): void {
  const options = { config: { isPage: true } };
  const serve = (route: string, type: string, file: string | URL) =>
    app.get(route, options, async (_, reply) => reply.type(type).send(await readFile(file)));
  app.get('/docs', options, (_, reply) => reply.type('text/html').send(page));
  serve('/openapi.yaml', 'application/yaml', new URL('../../openapi.yaml', import.meta.url));
  for (const [name, type] of Object.entries(assets)) {
    serve(`/docs/${name}`, type, createRequire(import.meta.url).resolve(`@fastify/swagger-ui/static/${name}`));
  }
}
