/** A tensor's three JSON forms: values, base64, and a range of a binary frame's payload. */
import { invalid } from './errors.js';
import type { Encoding, TensorInput, TensorOutput } from './schemas.js';
import { bytesOf, formatShape, sameShape, tensorFromBytes, viewAs, type HostTensor, type Shape } from './tensor.js';
import { elementsOf, flatten, tensorFromValues, toJsonElement, type FlatValues } from './values.js';

export function decodeTensor(tensor: TensorInput, payload: Uint8Array | undefined): HostTensor {
  const { dtype, data, base64, bytes } = tensor;
  const shape = tensor.shape ?? undefined;
  if ([data, base64, bytes].filter((form) => form != null).length !== 1) {
    throw invalid('A tensor has exactly one of "data", "base64" and "bytes".');
  }
  if (base64 != null) return tensorFromBytes(dtype, shape, decodeBase64(base64));
  if (bytes != null) return tensorFromBytes(dtype, shape, slicePayload(payload, ...bytes));
  return tensorFromValues(dtype, reshape(flatten(data), shape));
}

function reshape(flat: FlatValues, shape: Shape | undefined): FlatValues {
  if (shape === undefined) return flat;
  // Nesting shows nothing past an empty list, so [[], []] may be [2,0,5].
  const shown = flat.values.length === 0 ? shape.slice(0, flat.shape.length) : shape;
  if (flat.shape.length > 1 && !sameShape(flat.shape, shown)) {
    throw invalid(`"shape" is ${formatShape(shape)}, but "data" is nested as ${formatShape(flat.shape)}.`);
  }
  return { shape, values: flat.values };
}

export function decodeBase64(text: string, field = 'base64'): Uint8Array {
  // Buffer skips what it cannot read, which would shift every later value.
  const stray = /[^\w+/=\s-]|=\s*[^=\s]/.exec(text);
  if (stray) throw invalid(`"${field}" is not base64, from character ${stray.index} on.`);
  const digits = /\s/.test(text) ? text.replace(/\s/g, '') : text;
  const length = digits.includes('=') ? digits.indexOf('=') : digits.length;
  if (length % 4 === 1) throw invalid(`"${field}" is cut short: it ends in the middle of a byte.`);
  return Buffer.from(digits, 'base64');
}

export function slicePayload(payload: Uint8Array | undefined, offset: number, length: number): Uint8Array {
  if (!payload) throw invalid('"bytes" points into a binary WebSocket frame. Elsewhere, use "base64" or "data".');
  if (offset + length > payload.byteLength) {
    throw invalid(`"bytes" is [${offset},${length}], but the frame's payload has ${payload.byteLength} bytes.`);
  }
  return payload.subarray(offset, offset + length);
}

/** Under `bytes` the result holds the bytes themselves, and `encodeMessage` gives them their range. */
export function encodeTensor(tensor: HostTensor, encoding: Encoding): TensorOutput {
  const { dtype, shape, data } = tensor;
  if (encoding === 'data' || Array.isArray(data)) return { dtype, shape, data: elementsOf(tensor).map(toJsonElement) };
  if (encoding === 'bytes') return { dtype, shape, bytes: bytesOf(data) };
  return { dtype, shape, base64: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString('base64') };
}

/** Undoes `encodeTensor` under `bytes`, with no copy. */
export function tensorFromOutput({ dtype, shape, data, bytes }: TensorOutput): HostTensor {
  return { dtype, shape, data: dtype === 'string' ? (data as string[]) : viewAs(dtype, bytes!) };
}

const longestNumber = '-1.2345678901234567e-308,'.length;

/** The most JSON text that `encodeTensor` can lead to, for a tensor that is not of strings. */
export function jsonLengthOf(elements: number, byteLength: number, encoding: Encoding): number {
  if (encoding === 'bytes') return 0;
  return encoding === 'base64' ? Math.ceil(byteLength / 3) * 4 : elements * longestNumber;
}
