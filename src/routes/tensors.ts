/** A session's tensors as resources, in JSON, as `.npy` or as raw bytes. */
import { z } from 'zod';
import { results } from '../protocol/commands.js';
import { discard } from '../protocol/discard.js';
import { invalid } from '../protocol/errors.js';
import { decodeNpy } from '../protocol/npy.js';
import { dtype, handle, operand, shape, tensorOutput, type TensorOutput } from '../protocol/schemas.js';
import { tensorFromOutput } from '../protocol/tensor-json.js';
import { bytesOf, type HostTensor } from '../protocol/tensor.js';
import { validate } from '../protocol/validate.js';
import type { Task } from '../runtime/task.js';
import { jsonBody } from './bodies.js';
import { acceptedType, binaryTypes, download, downloadQuery, json, npy, raw } from './downloads.js';
import { execute, only, sessionOf } from './execute.js';
import type { Call, Route } from './route.js';

/** Takes a shape as people write it: `2,2`, `[2, 2]` or `(2,)`, and nothing for a scalar. */
const shapeText = z
  .string()
  .regex(/^[[(]?\s*(\d+\s*(,\s*\d+\s*)*,?\s*)?[\])]?$/, 'write it as sizes with commas between, as in 2,2')
  .transform((text) => (text.match(/\d+/g) ?? []).map(Number))
  .pipe(shape);

const executor = z.string().optional().describe("The executor to run on, by default the session's own.");
const putQuery = z.strictObject({
  dtype: dtype.optional().describe('The dtype of raw bytes or of a bare JSON value.'),
  shape: shapeText.optional().describe('The shape of raw bytes, as in 2,2. Left out, they are a vector.'),
  replace: z.stringbool().optional().describe('Binds the name even when it is in use.'),
  device: z.string().optional(),
  executor,
});
const getQuery = downloadQuery.extend({ executor });
const deleteQuery = z.strictObject({ executor });

const path = '/v1/sessions/:id/tensors/:name';

export const tensorRoutes: Route[] = [
  {
    method: 'PUT',
    path,
    operationId: 'putTensor',
    summary: 'Upload a tensor',
    query: putQuery,
    body: operand,
    binaryTypes,
    replies: { 200: handle, 202: handle },
    handle(call) {
      const session = sessionOf(call);
      const { shape: sizes, ...fields } = validate(putQuery, call.request.query, 'The query');
      const { value, payload } = readUpload(call, fields.dtype, sizes);
      const { body, params } = call.request;
      const onSettled = ({ error }: Task): void => {
        // The bytes of a command that was dropped may still be on their way into the pipe.
        if (body && !error) discard(body);
      };
      const command = { type: 'put', name: params.name, value, ...fields };
      return only(execute(call, session, [command], { payload, onSettled }));
    },
  },
  {
    method: 'GET',
    path,
    operationId: 'getTensor',
    summary: 'Download a tensor, in the form that Accept asks for',
    query: getQuery,
    binaryTypes,
    replies: { 200: tensorOutput },
    async handle(call) {
      const session = sessionOf(call);
      const query = validate(getQuery, call.request.query, 'The query');
      const mediaType = acceptedType(call);
      const encoding = mediaType === json ? query.encoding : 'bytes';
      const command = { type: 'read', name: call.request.params.name, ...query, encoding };
      const result = (await only(execute(call, session, [command], { binary: true }))) as TensorOutput;
      if (mediaType === json) return result;
      const { bytes } = result;
      if (bytes) call.reply.raw.once('finish', () => discard(bytes));
      return download(call, mediaType, tensorFromOutput(result));
    },
  },
  {
    method: 'DELETE',
    path,
    operationId: 'releaseTensor',
    summary: 'Release a name',
    query: deleteQuery,
    replies: { 200: results.release },
    handle(call) {
      const command = {
        type: 'release',
        names: [call.request.params.name],
        ...validate(deleteQuery, call.request.query, 'The query'),
      };
      return only(execute(call, sessionOf(call), [command], {}));
    },
  },
];

function readUpload(
  call: Call,
  dtype: HostTensor['dtype'] | undefined,
  shape: number[] | undefined,
): { value: unknown; payload?: Uint8Array } {
  const { mediaType, body = Buffer.alloc(0) } = call.request;
  if (mediaType === raw) {
    if (!dtype) throw invalid(`Raw bytes need ?dtype= and ?shape=. A .npy file needs the Content-Type ${npy}.`);
    return { value: { dtype, shape, bytes: [0, body.length] }, payload: body };
  }
  if (shape) throw invalid(`?shape= is for raw bytes, which need the Content-Type ${raw}.`);
  if (mediaType !== npy) return { value: jsonBody(call) };

  const { data, ...layout } = decodeNpy(body);
  if (Array.isArray(data)) return { value: { ...layout, data } };
  return { value: { ...layout, bytes: [0, data.byteLength] }, payload: bytesOf(data) };
}
