/** The tenant's shared variables. */
import { z } from 'zod';
import { results } from '../protocol/commands.js';
import { exhausted } from '../protocol/errors.js';
import { maximumJsonReplyBytes } from '../protocol/limits.js';
import { dtype, shape, size, tensorOutput, variableShape } from '../protocol/schemas.js';
import { encodeTensor, jsonLengthOf } from '../protocol/tensor-json.js';
import { validate } from '../protocol/validate.js';
import type { SharedValue } from '../runtime/variables/shared.js';
import { acceptedType, binaryTypes, download, downloadQuery, json } from './downloads.js';
import type { Route } from './route.js';

const description = z
  .object({
    name: z.string(),
    dtype,
    shape: shape.readonly(),
    declaredShape: variableShape.readonly(),
    byteLength: size,
    version: size.describe('How many updates it has had.'),
  })
  .meta({ id: 'SharedVariable' });

function describe({ name, layout, declared, byteLength, version }: SharedValue): z.infer<typeof description> {
  return { name, dtype: layout.dtype, shape: layout.shape, declaredShape: declared, byteLength, version };
}

const path = '/v1/variables/:name';

export const variableRoutes: Route[] = [
  {
    method: 'GET',
    path: '/v1/variables',
    operationId: 'listVariables',
    summary: 'List the shared variables',
    replies: { 200: z.object({ variables: z.array(description) }) },
    handle: ({ tenant }) => ({ variables: tenant.variables.list().map(describe) }),
  },
  {
    method: 'GET',
    path,
    operationId: 'getVariable',
    summary: "Download a shared variable's value, in the form that Accept asks for",
    query: downloadQuery,
    binaryTypes,
    replies: { 200: description.extend(tensorOutput.shape) },
    handle(call) {
      const { encoding = 'data' } = validate(downloadQuery, call.request.query, 'The query');
      const value = call.tenant.variables.get(call.request.params.name!);
      const [mediaType, tensor] = [acceptedType(call), value.lend()];
      if (mediaType !== json) return download(call, mediaType, tensor);
      if (jsonLengthOf(tensor.data.length, value.byteLength, encoding) > maximumJsonReplyBytes) {
        throw exhausted(`A reply may have ${maximumJsonReplyBytes} bytes of JSON. Accept ${binaryTypes.join(' or ')}.`);
      }
      return { ...describe(value), ...encodeTensor(tensor, encoding) };
    },
  },
  {
    method: 'DELETE',
    path,
    operationId: 'deleteVariable',
    summary: 'Delete a shared variable',
    replies: { 200: results.release },
    handle({ tenant, request }) {
      tenant.variables.delete(request.params.name!);
      return {};
    },
  },
];
