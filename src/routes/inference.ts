/** The tenant's functions, through the Open Inference Protocol. It calls them models. */
import { z } from 'zod';
import { EagerError, exhausted, invalid, quote } from '../protocol/errors.js';
import {
  decodeInference,
  describePort,
  encodeInference,
  inferenceRequest,
  inferenceResponse,
  jsonLengthHeader,
  tensorMetadata,
} from '../protocol/inference.js';
import type { Port } from '../protocol/ports.js';
import { version as serverVersion } from '../protocol/version.js';
import type { ServedFunction } from '../runtime/serving/served-function.js';
import { defaultTimeoutMs } from './bodies.js';
import { compressedReply, inflatedBody } from './compression.js';
import { json, raw } from './downloads.js';
import { requestEnded } from './execute.js';
import { checkReady } from './health.js';
import { whenAbandoned } from './idempotency.js';
import type { Call, Route } from './route.js';

/** A name has one model at a time. Its version never changes, so a client that pins it follows replacements. */
const version = '1';
const platform = 'onnxruntime_onnx';

/** The protocol has its own form for errors. */
export function isInferencePath(url: string): boolean {
  return /^\/v2(?:[/?]|$)/.test(url);
}

/** Runs `action` in the same turn as it finds the function, so that no replacement comes between the two. */
async function withModel<Value>({ tenant, request }: Call, action: (served: ServedFunction) => Value): Promise<Value> {
  const { model, version: asked = version } = request.params;
  await tenant.functions.lookFor(model!);
  const served = tenant.functions.get(model!);
  if (asked === version) return action(served);
  throw new EagerError('NOT_FOUND', `${quote(model)} has only the version "${version}", and no ${quote(asked)}.`);
}

async function readMessage(call: Call): Promise<[json: Buffer, payload: Buffer]> {
  const { jsonBytes, uploadBytes } = call.tenant.limits;
  const given = call.request.headers[jsonLengthHeader];
  if (given === undefined) return [await inflatedBody(call, jsonBytes, '--max-json-bytes'), Buffer.alloc(0)];
  const body = await inflatedBody(call, uploadBytes, '--max-upload-bytes');
  const length = /^\d+$/.test(String(given)) ? Number(given) : 0;
  if (length === 0 || length > body.length) {
    throw invalid(`${jsonLengthHeader} is ${quote(given)}, but must be the JSON's share of ${body.length} bytes.`);
  }
  if (length > jsonBytes) throw exhausted(`The JSON holds more than ${jsonBytes} bytes (--max-json-bytes).`);
  return [body.subarray(0, length), body.subarray(length)];
}

async function infer(call: Call): Promise<Buffer> {
  const { reply } = call;
  const interest = new AbortController();
  const timeOut = (): void =>
    interest.abort(new EagerError('DEADLINE_EXCEEDED', `There was no result within ${defaultTimeoutMs} ms.`));
  const timer = setTimeout(timeOut, defaultTimeoutMs);
  whenAbandoned(call, () => interest.abort(requestEnded));
  try {
    const message = await readMessage(call);
    const [head, ...payload] = await withModel(call, async (served) => {
      const { id, inputs, outputs } = decodeInference(...message, served.function);
      const tensors = await served.call(inputs, interest.signal);
      return encodeInference({ model_name: served.name, model_version: version, id }, outputs, tensors);
    });
    reply.type(payload.length > 0 ? raw : json);
    if (payload.length > 0) reply.header(jsonLengthHeader, head.length);
    return await compressedReply(call, payload.length > 0 ? Buffer.concat([head, ...payload]) : head);
  } finally {
    clearTimeout(timer);
  }
}

/** Triton's form, which its example clients read. Under batching, its shapes leave out the first size. */
function configurationOf({ name, batching, function: { inputs, outputs } }: ServedFunction): object {
  const describe = (port: Port): object => {
    const { datatype, shape } = describePort(port);
    const type = datatype === 'BYTES' ? 'STRING' : datatype;
    return { name: port.name, data_type: `TYPE_${type}`, dims: batching ? shape.slice(1) : shape };
  };
  return {
    name,
    platform,
    max_batch_size: batching?.maxBatchSize ?? 0,
    input: inputs.map(describe),
    output: outputs.map(describe),
    dynamic_batching: batching && { max_queue_delay_microseconds: Math.round(batching.maxDelayMs * 1000) },
  };
}

const strings = z.array(z.string());
const ready = z.object({ ready: z.literal(true) });

/** Each of these is served under a model's path, and again under its version's. */
const modelRoutes: Route[] = [
  {
    method: 'GET',
    path: '',
    operationId: 'describeModel',
    summary: "Describe a served function's inputs and outputs",
    replies: {
      200: z
        .object({
          name: z.string(),
          versions: strings,
          platform: z.string(),
          inputs: z.array(tensorMetadata),
          outputs: z.array(tensorMetadata),
        })
        .meta({ id: 'ModelMetadata' }),
    },
    handle: (call) =>
      withModel(call, ({ name, function: { inputs, outputs } }) => ({
        name,
        versions: [version],
        platform,
        inputs: inputs.map(describePort),
        outputs: outputs.map(describePort),
      })),
  },
  {
    method: 'GET',
    path: '/ready',
    operationId: 'checkModel',
    summary: 'Answers 200 while a function is served',
    replies: { 200: ready.extend({ name: z.string() }) },
    handle: (call) => withModel(call, ({ name }) => ({ name, ready: true })),
  },
  {
    method: 'GET',
    path: '/config',
    operationId: 'getModelConfiguration',
    summary: "Describe a served function as Triton's model configuration does",
    replies: { 200: z.looseObject({ name: z.string(), max_batch_size: z.int() }) },
    handle: (call) => withModel(call, configurationOf),
  },
  {
    method: 'POST',
    path: '/infer',
    operationId: 'infer',
    summary: 'Call a served function. Binary tensors follow the JSON, whose length is Inference-Header-Content-Length',
    isPure: true,
    takes: 'compressed bytes',
    body: inferenceRequest,
    binaryTypes: [raw],
    replies: { 200: inferenceResponse },
    handle: infer,
  },
];

export const inferenceRoutes: Route[] = [
  {
    method: 'GET',
    path: '/v2',
    operationId: 'describeServer',
    summary: 'Describe the server, and its extensions of the Open Inference Protocol',
    replies: { 200: z.object({ name: z.string(), version: z.string(), extensions: strings }) },
    handle: () => ({
      name: 'eagerd',
      version: serverVersion,
      extensions: ['binary_tensor_data', 'model_configuration'],
    }),
  },
  {
    method: 'GET',
    path: '/v2/health/live',
    operationId: 'checkServerLive',
    summary: 'Answers while the server is up',
    replies: { 200: z.object({ live: z.literal(true) }) },
    handle: () => ({ live: true }),
  },
  {
    method: 'GET',
    path: '/v2/health/ready',
    operationId: 'checkServerReady',
    summary: 'Answers 200 once functions can run',
    replies: { 200: ready },
    handle({ server }) {
      checkReady(server);
      return { ready: true };
    },
  },
  {
    method: 'POST',
    path: '/v2/repository/index',
    operationId: 'listModels',
    summary: 'List the served functions',
    isPure: true,
    onChief: true,
    replies: { 200: z.array(z.object({ name: z.string(), version: z.string(), state: z.literal('READY') })) },
    handle: ({ tenant }) => tenant.functions.list().map(({ name }) => ({ name, version, state: 'READY' })),
  },
  ...modelRoutes.flatMap((route) => [
    { ...route, path: `/v2/models/:model${route.path}` },
    { ...route, path: `/v2/models/:model/versions/:version${route.path}`, operationId: `${route.operationId}Version` },
  ]),
];
