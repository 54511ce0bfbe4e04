import { z } from 'zod';
import type { Result } from '../protocol/commands.js';
import { operatorDescription } from '../protocol/operators.js';
import { validate } from '../protocol/validate.js';
import { describeOperator, describeOperators } from '../runtime/ops/catalogue.js';
import { broadcasting, shapePreserving } from '../runtime/ops/traits.js';
import { commandsBody, commandsEnvelope, commandsReply, opBody, opReply, readBody } from './bodies.js';
import { executeSessionless, only } from './execute.js';
import type { Call, Route } from './route.js';

const opsetQuery = z.strictObject({ opset: z.coerce.number().int().min(1).optional() });

const briefBodyBytes = 2048;

/** Two tensors that fit in such a body broadcast to a quarter of a million values at most. */
function isBrief(
  { request: { params, body } }: Call,
  { inputs, attrs }: Pick<z.infer<typeof opBody>, 'inputs' | 'attrs'>,
): boolean {
  const isElementwise = broadcasting.has(params.op!) || shapePreserving.has(params.op!);
  return isElementwise && !attrs && (inputs?.length ?? 0) <= 2 && (body?.length ?? 0) <= briefBodyBytes;
}

export const sessionlessRoutes: Route[] = [
  {
    method: 'POST',
    path: '/v1/ops/:op',
    operationId: 'runOp',
    summary: 'Run one operator on the tensors in the request',
    isPure: true,
    body: opBody,
    replies: { 200: opReply },
    async handle(call) {
      const { timeoutMs, fetch, ...fields } = readBody(call, opBody);
      const command = {
        type: 'op',
        op: call.request.params.op,
        ...fields,
        fetch: typeof fetch === 'string' ? fetch : true,
      };
      const options = { timeoutMs, isBrief: isBrief(call, fields) };
      const { outputs } = (await only(executeSessionless(call, [command], options))) as Result<'op'>;
      return { outputs: outputs.map((output) => output && { ...output, name: undefined, device: undefined }) };
    },
  },
  {
    method: 'POST',
    path: '/v1/run',
    operationId: 'run',
    summary: 'Run commands in a session that ends with the request',
    body: commandsBody,
    replies: { 200: commandsReply },
    async handle(call) {
      const { commands, timeoutMs } = readBody(call, commandsEnvelope);
      return { results: await executeSessionless(call, commands, { timeoutMs, waitForAll: true }) };
    },
  },
  {
    method: 'GET',
    path: '/v1/ops',
    operationId: 'listOperators',
    summary: 'Describe every operator',
    replies: { 200: z.object({ opset: z.int(), ops: z.array(operatorDescription) }) },
    handle: describeOperators,
  },
  {
    method: 'GET',
    path: '/v1/ops/:op',
    operationId: 'describeOperator',
    summary: "Describe an operator's inputs, outputs, attributes and working dtypes",
    query: opsetQuery,
    replies: { 200: operatorDescription },
    handle: ({ request }) =>
      describeOperator(request.params.op!, validate(opsetQuery, request.query, 'The query').opset),
  },
];
