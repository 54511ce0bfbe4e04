/** A binary frame is the JSON's length as a uint32, the JSON, padding to a multiple of 8, and the payload. */
import { invalid } from './errors.js';
import { stringifyJson } from './json-output.js';

const lengthBytes = 4;
const utf8 = new TextEncoder();

const align = (offset: number): number => Math.ceil(offset / 8) * 8;

/** Returns a text frame or, when the message holds bytes, the parts of a binary one. The bytes are not copied. */
export function encodeMessage(message: unknown): string | Uint8Array[] {
  const parts: Uint8Array[] = [];
  let payloadLength = 0;
  const text = stringifyJson(message, (bytes) => {
    const offset = align(payloadLength);
    if (offset > payloadLength) parts.push(new Uint8Array(offset - payloadLength));
    parts.push(bytes);
    payloadLength = offset + bytes.byteLength;
    return [offset, bytes.byteLength];
  });
  if (parts.length === 0) return text;

  const json = utf8.encode(text);
  const head = new Uint8Array(align(lengthBytes + json.byteLength));
  new DataView(head.buffer).setUint32(0, json.byteLength, true);
  head.set(json, lengthBytes);
  return [head, ...parts];
}

export function totalLength(parts: readonly Uint8Array[]): number {
  return parts.reduce((total, part) => total + part.byteLength, 0);
}

export function splitFrame(frame: Uint8Array): { json: Uint8Array; payload: Uint8Array } {
  const end =
    frame.byteLength < lengthBytes
      ? Infinity
      : lengthBytes + new DataView(frame.buffer, frame.byteOffset).getUint32(0, true);
  if (end > frame.byteLength) {
    throw invalid(
      `A binary frame starts with its JSON's length as a little-endian uint32, and this one of ${frame.byteLength} bytes is too short for that.`,
    );
  }
  return { json: frame.subarray(lengthBytes, end), payload: frame.subarray(align(end)) };
}

/** The stream's optional subprotocol, and the start of one that carries a token in base64url. */
export const streamProtocol = 'eagerd';
export const tokenProtocolPrefix = 'eagerd.bearer.';
