/** The Open Inference Protocol's messages, with its extension for binary tensors. */
import { z } from 'zod';
import type { Dtype } from './dtypes.js';
import { EagerError, exhausted, invalid, quote, within } from './errors.js';
import { parseJson } from './json-input.js';
import { stringifyJson } from './json-output.js';
import { maximumJsonReplyBytes, maximumOperands, maximumStringBytes, stringOverhead } from './limits.js';
import type { Port } from './ports.js';
import { findRepeat } from './repeats.js';
import { shape, size } from './schemas.js';
import { decodeTensor, jsonLengthOf } from './tensor-json.js';
import { bytesOf, elementCount, formatShape, tensorFromBytes, type HostTensor, type Shape } from './tensor.js';
import { validate } from './validate.js';
import { elementsOf } from './values.js';

/** Gives the JSON's length in bytes, when tensors' bytes follow it. */
export const jsonLengthHeader = 'inference-header-content-length';

const datatypes = {
  bool: 'BOOL',
  uint8: 'UINT8',
  uint16: 'UINT16',
  uint32: 'UINT32',
  uint64: 'UINT64',
  int8: 'INT8',
  int16: 'INT16',
  int32: 'INT32',
  int64: 'INT64',
  float16: 'FP16',
  float32: 'FP32',
  float64: 'FP64',
  string: 'BYTES',
} as const satisfies Record<Dtype, string>;

const dtypeOf = new Map(Object.entries(datatypes).map(([dtype, datatype]) => [datatype, dtype as Dtype]));
const datatype = z.enum(Object.values(datatypes)).meta({ id: 'Datatype' });

// Unlike a command's, unknown fields pass here: the protocol's clients each add their own.
const requestInput = z.object({
  name: z.string(),
  shape,
  datatype,
  data: z.unknown().optional().describe('The values, flat or nested.'),
  parameters: z
    .looseObject({ binary_data_size: size.nullish().describe('How many of the bytes after the JSON are its values.') })
    .nullish(),
});

const requestOutput = z.object({
  name: z.string(),
  parameters: z.looseObject({ binary_data: z.boolean().nullish() }).nullish(),
});

export const inferenceRequest = z
  .object({
    id: z.string().nullish(),
    parameters: z
      .looseObject({ binary_data_output: z.boolean().nullish().describe("The default for outputs' binary_data.") })
      .nullish(),
    inputs: z.array(requestInput).max(maximumOperands),
    outputs: z.array(requestOutput).max(maximumOperands).nullish().describe('Left out, it is all of them.'),
  })
  .meta({ id: 'InferenceRequest' });

export const inferenceResponse = z
  .object({
    model_name: z.string(),
    model_version: z.string(),
    id: z.string().optional(),
    outputs: z.array(
      z.object({
        name: z.string(),
        datatype,
        shape: shape.readonly(),
        data: z.array(z.union([z.number(), z.bigint(), z.string(), z.boolean()])).optional(),
        parameters: z.object({ binary_data_size: size }).optional(),
      }),
    ),
  })
  .meta({ id: 'InferenceResponse' });
type InferenceResponse = z.infer<typeof inferenceResponse>;

export const inferenceError = z.object({ error: z.string() }).meta({ id: 'InferenceError' });

export const tensorMetadata = z
  .object({ name: z.string(), datatype, shape: z.array(z.int()).describe('-1 is a size that may vary.') })
  .meta({ id: 'TensorMetadata' });

export function describePort({ name, dtype, shape = [null] }: Port): z.infer<typeof tensorMetadata> {
  return { name, datatype: datatypes[dtype], shape: shape.map((size) => (typeof size === 'number' ? size : -1)) };
}

export interface WantedOutput {
  name: string;
  /** Its place among the function's outputs. */
  position: number;
  binary: boolean;
}

export interface Inference {
  id: string | undefined;
  /** In the order of the function's inputs. */
  inputs: HostTensor[];
  outputs: WantedOutput[];
}

export function decodeInference(
  json: Buffer,
  payload: Buffer,
  signature: { inputs: readonly Port[]; outputs: readonly Port[] },
): Inference {
  const request = validate(inferenceRequest, parseJson(withNonFiniteQuoted(json)), 'The body');
  const inputs = new Array<HostTensor>(signature.inputs.length);
  let offset = 0;
  for (const [input, position] of matchPorts('input', request.inputs, signature.inputs)) {
    const end = offset + (input.parameters?.binary_data_size ?? 0);
    try {
      if (end > payload.length) {
        throw invalid(`Its bytes end at ${end}, but ${payload.length} follow the JSON (${jsonLengthHeader}).`);
      }
      inputs[position] = decodeInput(input, payload.subarray(offset, end), signature.inputs[position]!);
    } catch (error) {
      throw within(`The input ${quote(input.name)}`, error);
    }
    offset = end;
  }
  const missing = signature.inputs.find((_, position) => !inputs[position]);
  if (missing) throw invalid(`The input ${quote(missing.name)} is missing. ${listPorts('input', signature.inputs)}`);
  if (offset < payload.length) throw invalid(`${payload.length} bytes follow the JSON, but the inputs take ${offset}.`);

  const asked: readonly z.infer<typeof requestOutput>[] = request.outputs?.length ? request.outputs : signature.outputs;
  const outputs = matchPorts('output', asked, signature.outputs).map(([{ name, parameters }, position]) => ({
    name,
    position,
    binary: parameters?.binary_data ?? request.parameters?.binary_data_output ?? false,
  }));
  return { id: request.id ?? undefined, inputs, outputs };
}

/** Python writes NaN and Infinity as bare words, which JSON does not have. */
function withNonFiniteQuoted(json: Buffer): Buffer {
  if (!json.includes('NaN') && !json.includes('Infinity')) return json;
  let inString = false;
  const text = json.toString('latin1').replace(/\\.|"|NaN|-?Infinity/g, (token) => {
    if (token === '"') inString = !inString;
    return inString || token === '"' ? token : `"${token}"`;
  });
  return Buffer.from(text, 'latin1');
}

function listPorts(kind: string, ports: readonly Port[]): string {
  return `The model's ${kind}s are ${ports.map(({ name }) => quote(name)).join(', ') || 'none'}.`;
}

/** To pass over one of these would give the caller something other than what it asked for. */
const unsupportedParameters = ['classification', 'shared_memory_region'];

function matchPorts<Given extends { name: string; parameters?: Record<string, unknown> | null | undefined }>(
  kind: 'input' | 'output',
  given: readonly Given[],
  ports: readonly Port[],
): [Given, position: number][] {
  const twice = findRepeat(given, ({ name }) => name);
  if (twice) throw invalid(`The ${kind} ${quote(twice.name)} is given twice.`);
  return given.map((tensor) => {
    const { name, parameters } = tensor;
    const position = ports.findIndex((port) => port.name === name);
    if (position < 0) throw invalid(`There is no ${kind} ${quote(name)}. ${listPorts(kind, ports)}`);
    const unsupported = unsupportedParameters.find((parameter) => parameters?.[parameter]);
    if (unsupported) {
      throw new EagerError(
        'UNIMPLEMENTED',
        `The parameter ${unsupported} of the ${kind} ${quote(name)} is not supported.`,
      );
    }
    return [tensor, position];
  });
}

function decodeInput(
  { datatype, shape, data, parameters }: z.infer<typeof requestInput>,
  bytes: Buffer,
  port: Port,
): HostTensor {
  const dtype = dtypeOf.get(datatype)!;
  if (dtype !== port.dtype) throw invalid(`It is ${datatype}, but must be ${datatypes[port.dtype]} (${port.dtype}).`);
  if ((data == null) === (parameters?.binary_data_size == null)) {
    throw invalid('It needs exactly one of "data" and the parameter binary_data_size.');
  }
  if (data != null) return decodeTensor({ dtype, shape, data }, undefined);
  return dtype === 'string'
    ? { dtype, shape, data: decodeStrings(bytes, shape) }
    : tensorFromBytes(dtype, shape, bytes);
}

const utf8 = new TextDecoder('utf-8', { fatal: true, ignoreBOM: true });
const prefixBytes = 4;

/** Each element is its length, as a little-endian uint32, and then its bytes. */
function decodeStrings(bytes: Buffer, shape: Shape): string[] {
  const count = elementCount(shape);
  if (bytes.length + (stringOverhead - prefixBytes) * count > maximumStringBytes) {
    throw exhausted(`The limit for strings is ${maximumStringBytes} bytes, counting ${stringOverhead} more for each.`);
  }
  const strings: string[] = [];
  let offset = 0;
  while (strings.length < count) {
    const start = offset + prefixBytes;
    offset = start > bytes.length ? start : start + bytes.readUInt32LE(offset);
    if (offset > bytes.length) throw invalid(`Its bytes end in element ${strings.length}, of ${count}.`);
    try {
      strings.push(utf8.decode(bytes.subarray(start, offset)));
    } catch {
      throw invalid(`Element ${strings.length} is not UTF-8 text, which is all that an ONNX string holds.`);
    }
  }
  if (offset < bytes.length) throw invalid(`Its bytes hold more than the ${count} elements of ${formatShape(shape)}.`);
  return strings;
}

function encodeStrings(strings: readonly string[]): Uint8Array {
  const bytes = Buffer.alloc(strings.reduce((total, text) => total + prefixBytes + Buffer.byteLength(text), 0));
  let offset = 0;
  for (const text of strings) {
    const length = bytes.write(text, offset + prefixBytes);
    offset = bytes.writeUInt32LE(length, offset) + length;
  }
  return bytes;
}

/** Gives the JSON, and then the bytes of each binary output. */
export function encodeInference(
  heading: Omit<InferenceResponse, 'outputs'>,
  wanted: readonly WantedOutput[],
  tensors: readonly HostTensor[],
): [json: Buffer, ...payload: Uint8Array[]] {
  const payload: Uint8Array[] = [];
  let jsonLength = 0;
  const outputs = wanted.map(({ name, position, binary }) => {
    const tensor = tensors[position]!;
    const { dtype, shape, data } = tensor;
    const layout = { name, datatype: datatypes[dtype], shape };
    if (binary) {
      payload.push(Array.isArray(data) ? encodeStrings(data) : bytesOf(data));
      return { ...layout, parameters: { binary_data_size: payload.at(-1)!.length } };
    }
    jsonLength += Array.isArray(data) ? JSON.stringify(data).length : jsonLengthOf(data.length, 0, 'data');
    if (jsonLength > maximumJsonReplyBytes) {
      throw exhausted(
        `A reply may have ${maximumJsonReplyBytes} bytes of JSON. Ask for ${quote(name)} with binary_data.`,
      );
    }
    return { ...layout, data: elementsOf(tensor) };
  });
  return [Buffer.from(stringifyJson({ ...heading, outputs } satisfies InferenceResponse)), ...payload];
}
