/** A binary frame is the JSON's length as a uint32, the JSON, padding to a multiple of 8, and the payload. */
import { invalid } from './errors.js';
import { stringifyJson } from './json-output.js';

const lengthBytes = 4;
const utf8 = new TextEncoder();

const align = (offset: number): number => Math.ceil(offset / 8) * 8;

/** Returns a text frame or, when the message holds bytes, the parts of a binary one. The bytes are not copied. */
export function encodeMessage(message: unknown): string | Uint8Array[] {
  const { json, parts } = encodeParts(message);
  return parts.length === 0 ? json : [headOf(json), ...parts];
}

/** A message's JSON, and the parts of its payload. */
export function encodeParts(message: unknown): { json: string; parts: Uint8Array[] } {
  const parts: Uint8Array[] = [];
  let payloadLength = 0;
  const json = stringifyJson(message, (bytes) => {
    const offset = align(payloadLength);
    if (offset > payloadLength) parts.push(new Uint8Array(offset - payloadLength));
    parts.push(bytes);
    payloadLength = offset + bytes.byteLength;
    return [offset, bytes.byteLength];
  });
  return { json, parts };
}

/** All of a binary frame that comes before its payload. */
export function headOf(text: string): Uint8Array {
  const json = utf8.encode(text);
  const head = new Uint8Array(align(lengthBytes + json.byteLength));
  new DataView(head.buffer).setUint32(0, json.byteLength, true);
  head.set(json, lengthBytes);
  return head;
}

export function totalLength(parts: readonly Uint8Array[]): number {
  return parts.reduce((total, part) => total + part.byteLength, 0);
}

export function join(parts: readonly Uint8Array[], target?: Uint8Array): Uint8Array {
  if (parts.length === 1 && !target) return parts[0]!;
  const joined = target ?? new Uint8Array(totalLength(parts));
  let offset = 0;
  for (const part of parts) {
    joined.set(part, offset);
    offset += part.byteLength;
  }
  return joined;
}

/** Takes a frame as the fragments that it came in, and gives views of them, so that both lengths are known before any copy. */
export function splitFrame(fragments: readonly Uint8Array[]): { json: Uint8Array[]; payload: Uint8Array[] } {
  const length = totalLength(fragments);
  const jsonEnd = length < lengthBytes ? Infinity : lengthBytes + uint32Of(join(slice(fragments, 0, lengthBytes)));
  if (jsonEnd > length) {
    throw invalid(
      `A binary frame starts with its JSON's length as a little-endian uint32, and this one of ${length} bytes is too short for that.`,
    );
  }
  return { json: slice(fragments, lengthBytes, jsonEnd), payload: slice(fragments, align(jsonEnd), length) };
}

function slice(parts: readonly Uint8Array[], start: number, end: number): Uint8Array[] {
  const views = [];
  let offset = 0;
  for (const part of parts) {
    const [from, to] = [Math.max(start - offset, 0), Math.min(end - offset, part.byteLength)];
    if (from < to) views.push(part.subarray(from, to));
    offset += part.byteLength;
  }
  return views;
}

function uint32Of({ buffer, byteOffset }: Uint8Array): number {
  return new DataView(buffer, byteOffset).getUint32(0, true);
}

/** The WebSocket fragments to send a frame's parts in. Small parts are joined, and large ones spared that copy. */
export function fragmentsOf(parts: readonly Uint8Array[]): readonly Uint8Array[] {
  return totalLength(parts) < 64 * 1024 ? [join(parts)] : parts;
}

/** The stream's optional subprotocol, and the start of one that carries a token in base64url. */
export const streamProtocol = 'eagerd';
export const tokenProtocolPrefix = 'eagerd.bearer.';
