/** Describes the routes as an OpenAPI document, from the zod schemas that validate them. */
import { readFileSync } from 'node:fs';
import { z } from 'zod';
import { streamReply } from '../dist/protocol/commands.js';
import { inferenceError } from '../dist/protocol/inference.js';
import { maximumKeyLength } from '../dist/protocol/limits.js';
import { streamQuery } from '../dist/protocol/streams.js';
import { errorReply } from '../dist/routes/bodies.js';
import { routes, streamPath } from '../dist/routes/index.js';
import { isInferencePath } from '../dist/routes/inference.js';

const { version, description } = JSON.parse(readFileSync(new URL('../package.json', import.meta.url), 'utf8'));
const schemas = {};

function tidy({ zodSchema, jsonSchema }) {
  if (zodSchema instanceof z.ZodBigInt) Object.assign(jsonSchema, { type: 'integer', format: 'int64' });
  if (jsonSchema.minimum === Number.MIN_SAFE_INTEGER) delete jsonSchema.minimum;
  if (jsonSchema.maximum === Number.MAX_SAFE_INTEGER) delete jsonSchema.maximum;
  delete jsonSchema.readOnly;
}

/** Moves every schema that has an id to the document's components. */
function convert(schema) {
  const converted = z.toJSONSchema(z.object({ schema }), { io: 'input', unrepresentable: 'any', override: tidy });
  const { properties, $defs = {} } = JSON.parse(
    JSON.stringify(converted).replaceAll('#/$defs/', '#/components/schemas/'),
  );
  for (const [id, definition] of Object.entries($defs)) schemas[id] = { ...definition, id: undefined };
  return properties.schema;
}

function content(schema, binaryTypes = []) {
  const binary = binaryTypes.map((type) => [type, { schema: { type: 'string', format: 'binary' } }]);
  return { 'application/json': schema && { schema: convert(schema) }, ...Object.fromEntries(binary) };
}

const keyParameter = { $ref: '#/components/parameters/IdempotencyKey' };
const IdempotencyKey = {
  name: 'Idempotency-Key',
  in: 'header',
  description:
    'A retry with the same key gets the first reply, marked `Idempotent-Replayed: true`, and repeats no effect.',
  schema: { type: 'string', minLength: 1, maxLength: maximumKeyLength },
};

function parametersOf(path, query, method) {
  const inPath = [...path.matchAll(/:(\w+)/g)].map(([, name]) => ({
    name,
    in: 'path',
    required: true,
    schema: { type: 'string' },
  }));
  const inQuery = Object.entries(query?.shape ?? {}).map(([name, schema]) => ({
    name,
    in: 'query',
    description: schema.description,
    schema: { ...convert(schema), description: undefined },
  }));
  const all = [...inPath, ...inQuery, ...(method === 'POST' ? [{ ...keyParameter }] : [])];
  return all.length > 0 ? all : undefined;
}

const statusMeanings = { 200: 'Done', 201: 'Created', 202: 'Accepted by an asynchronous executor, and still to run' };

function operationOf({ method, path, operationId, summary, query, body, takes, binaryTypes, replies, open }) {
  const responses = Object.entries(replies).map(([status, schema]) => [
    status,
    { description: statusMeanings[status], content: content(schema, method === 'PUT' ? [] : binaryTypes) },
  ]);
  const failure = isInferencePath(path) ? inferenceError : errorReply;
  return {
    operationId,
    summary,
    security: open && [],
    parameters: parametersOf(path, query, method),
    requestBody: (body ?? takes) && { content: content(body, binaryTypes) },
    responses: { ...Object.fromEntries(responses), default: { description: 'Failed', content: content(failure) } },
  };
}

export function openApiDocument() {
  const paths = {};
  const pathItem = (path) => (paths[path.replace(/:(\w+)/g, '{$1}')] ??= {});
  for (const route of routes) pathItem(route.path)[route.method.toLowerCase()] = operationOf(route);
  pathItem(streamPath).get = {
    operationId: 'openStream',
    summary: 'Upgrade to a WebSocket that takes commands',
    description:
      'A message is a Command, a list of them, or on a named stream {seq, ack, commands}. Every message from the server is a list of replies.',
    parameters: parametersOf(streamPath, streamQuery),
    responses: {
      101: { description: 'Upgraded', content: content(z.array(streamReply.meta({ id: 'StreamReply' }))) },
      default: { description: 'Failed', content: content(errorReply) },
    },
  };
  return {
    openapi: '3.1.0',
    info: { title: 'eagerd', version, description },
    security: [{}, { token: [] }],
    paths,
    components: {
      securitySchemes: { token: { type: 'http', scheme: 'bearer' } },
      parameters: { IdempotencyKey },
      schemas,
    },
  };
}
