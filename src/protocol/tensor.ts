import { storage, widthOf, type Dtype, type FixedDtype } from './dtypes.js';
import { exhausted, invalid } from './errors.js';
import { maximumStringBytes, stringOverhead } from './limits.js';

export type Shape = readonly number[];

export type FixedData =
  | Float32Array
  | Float64Array
  | Int8Array
  | Int16Array
  | Int32Array
  | BigInt64Array
  | Uint8Array
  | Uint16Array
  | Uint32Array
  | BigUint64Array;

/** A tensor whose values are in this process's memory, in row-major order. */
export interface HostTensor {
  readonly dtype: Dtype;
  readonly shape: Shape;
  readonly data: FixedData | string[];
}

export function elementCount(shape: Shape): number {
  return shape.includes(0) ? 0 : shape.reduce((count, size) => count * size, 1);
}

export function sameShape(first: Shape, second: Shape): boolean {
  if (first === second) return true;
  return first.length === second.length && first.every((size, axis) => size === second[axis]);
}

export function formatShape(shape: readonly unknown[]): string {
  return `[${shape.join(',')}]`;
}

/** The shape that operands of these shapes broadcast to, if they do. */
export function broadcastShape(shapes: readonly Shape[]): Shape | undefined {
  const first = shapes[0];
  if (first && shapes.every((shape) => sameShape(shape, first))) return first;
  const rank = Math.max(...shapes.map((shape) => shape.length));
  const result = new Array<number>(rank).fill(1);
  for (const shape of shapes) {
    for (const [axis, size] of shape.entries()) {
      const place = rank - shape.length + axis;
      if (result[place] === 1) result[place] = size;
      else if (size !== 1 && size !== result[place]) return undefined;
    }
  }
  return result;
}

/** Strings count as their UTF-8 bytes. */
export function byteLengthOf({ data }: HostTensor): number {
  return Array.isArray(data) ? data.reduce((total, text) => total + Buffer.byteLength(text), 0) : data.byteLength;
}

export function checkByteLength(dtype: Dtype, shape: Shape, byteLength: number, limit: number): void {
  const size = (): string => `A tensor of ${dtype} ${formatShape(shape)} would take ${byteLength} bytes`;
  if (byteLength > limit) throw exhausted(`${size()}. The limit is ${limit} (--max-tensor-bytes).`);
  if (dtype === 'string' && byteLength + stringOverhead * elementCount(shape) > maximumStringBytes) {
    throw exhausted(
      `${size()}. The limit for strings is ${maximumStringBytes}, counting ${stringOverhead} more for each.`,
    );
  }
}

export function copyOf(tensor: HostTensor): HostTensor {
  return { ...tensor, data: tensor.data.slice() };
}

export function bytesOf(data: FixedData): Uint8Array<ArrayBuffer> {
  return new Uint8Array(data.buffer as ArrayBuffer, data.byteOffset, data.byteLength);
}

/** Views `bytes` as values of `dtype`, and copies them only when they are misaligned. */
export function viewAs(dtype: FixedDtype, bytes: Uint8Array): FixedData {
  const width = widthOf(dtype);
  const aligned = bytes.byteOffset % width === 0 ? bytes : new Uint8Array(bytes);
  return new storage[dtype](aligned.buffer as ArrayBuffer, aligned.byteOffset, aligned.byteLength / width);
}

/** Checks a caller's little-endian bytes against their dtype and shape. With no shape they are a vector. */
export function tensorFromBytes(dtype: Dtype, declaredShape: Shape | undefined, bytes: Uint8Array): HostTensor {
  if (dtype === 'string') throw invalid('Strings have no fixed width, so they travel as "data" and not as bytes.');
  const width = widthOf(dtype);
  const shape = declaredShape ?? [Math.ceil(bytes.byteLength / width)];
  const expected = elementCount(shape) * width;
  if (bytes.byteLength !== expected) {
    throw invalid(`${dtype} of shape ${formatShape(shape)} takes ${expected} bytes, but ${bytes.byteLength} came.`);
  }
  const strayIndex = dtype === 'bool' ? bytes.findIndex((byte) => byte > 1) : -1;
  if (strayIndex >= 0) throw invalid(`A bool is the byte 0 or 1, but byte ${strayIndex} is ${bytes[strayIndex]}.`);
  return { dtype, shape, data: viewAs(dtype, bytes) };
}
