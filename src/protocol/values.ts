/** Conversions between JSON's values and a tensor's storage. None of them changes a value silently. */
import { Float16Array, f16round } from '@petamoriken/float16';
import { integerRange, isFloat, storage, type Dtype, type FloatDtype, type IntegerDtype } from './dtypes.js';
import { invalid, quote } from './errors.js';
import { maximumRank } from './limits.js';
import { elementCount, formatShape, type HostTensor, type Shape } from './tensor.js';

export type JsonElement = number | string | boolean;

export interface FlatValues {
  readonly shape: Shape;
  readonly values: readonly unknown[];
}

export type NonFinite = 'NaN' | 'Infinity' | '-Infinity';

const decimalInteger = /^-?\d{1,20}$/;

const roundTo: Readonly<Record<FloatDtype, (value: number) => number>> = {
  float16: f16round,
  float32: Math.fround,
  float64: (value) => value,
};

export function isNonFinite(value: unknown): value is NonFinite {
  return value === 'NaN' || value === 'Infinity' || value === '-Infinity';
}

/** Flattens a scalar or a nested list, which must be rectangular. */
export function flatten(nested: unknown): FlatValues {
  const shape: number[] = [];
  for (let level = nested; Array.isArray(level); level = level[0]) {
    if (shape.push(level.length) > maximumRank) throw invalid(`A tensor may have at most ${maximumRank} dimensions.`);
  }
  if (shape.length === 1) return { shape, values: nested as unknown[] };

  const values: unknown[] = [];
  const path: number[] = [];
  const visit = (level: unknown): void => {
    const size = shape[path.length];
    if (size === undefined) return void values.push(level);
    if (!Array.isArray(level) || level.length !== size) {
      const found = Array.isArray(level) ? `has ${level.length} values` : `is ${quote(level)}`;
      throw invalid(`The lists are ragged: ${formatShape(path)} ${found}, where a list of ${size} should be.`);
    }
    for (let index = 0; index < size; index++) {
      path.push(index);
      visit(level[index]);
      path.pop();
    }
  };
  visit(nested);
  return { shape, values };
}

/** Returns undefined for what is no float, or would overflow `dtype`. */
export function readFloat(value: unknown, dtype: FloatDtype): number | undefined {
  if (typeof value === 'string') return isNonFinite(value) ? Number(value) : undefined;
  if (typeof value !== 'number' && typeof value !== 'bigint') return undefined;
  return Number.isFinite(roundTo[dtype](Number(value))) ? Number(value) : undefined;
}

/** Returns undefined for what is no integer, or is a number that parsing may already have rounded. */
export function readInteger(value: unknown): number | bigint | undefined {
  if (typeof value === 'number') return Number.isSafeInteger(value) ? value : undefined;
  if (typeof value === 'string') return decimalInteger.test(value) ? BigInt(value) : undefined;
  return typeof value === 'bigint' ? value : undefined;
}

interface ElementReader {
  read: (value: unknown) => unknown;
  expected: string;
}

function integerReader(dtype: IntegerDtype): ElementReader {
  const [lowest, highest] = integerRange(dtype);
  const wide = dtype.endsWith('64');
  return {
    read(value) {
      const integer = readInteger(value);
      if (integer === undefined || integer < lowest || integer > highest) return undefined;
      return wide ? BigInt(integer) : Number(integer);
    },
    expected: `whole numbers from ${lowest} to ${highest}${wide ? ' (beyond 2^53, as digits or a decimal string)' : ''}`,
  };
}

function elementReader(dtype: Dtype): ElementReader {
  if (dtype === 'string') return { read: (value) => (typeof value === 'string' ? value : undefined), expected: 'text' };
  if (dtype === 'bool') {
    return {
      read: (value) => (typeof value === 'boolean' || value === 0 || value === 1 ? Number(value) : undefined),
      expected: 'true or false',
    };
  }
  if (!isFloat(dtype)) return integerReader(dtype);
  return {
    read: (value) => readFloat(value, dtype),
    expected: 'numbers within its range, "NaN", "Infinity" and "-Infinity"',
  };
}

export function tensorFromValues(dtype: Dtype, { shape, values }: FlatValues): HostTensor {
  if (values.length !== elementCount(shape)) {
    throw invalid(`Shape ${formatShape(shape)} holds ${elementCount(shape)} values, but ${values.length} came.`);
  }
  const { read, expected } = elementReader(dtype);
  const data = dtype === 'string' ? new Array<string>(values.length) : new storage[dtype](values.length);
  const target: Record<number, unknown> = dtype === 'float16' ? halvesOf(data) : data;
  for (let index = 0; index < values.length; index++) {
    const element = read(values[index]);
    if (element === undefined) {
      const place = shape.length === 0 ? '' : ` (element ${index})`;
      throw invalid(`${quote(values[index])}${place} does not fit ${dtype}, which holds ${expected}.`);
    }
    target[index] = element;
  }
  return { dtype, shape, data };
}

function halvesOf(data: HostTensor['data']): Float16Array {
  const bits = data as Uint16Array<ArrayBuffer>;
  return new Float16Array(bits.buffer, bits.byteOffset, bits.length);
}

/** A tensor's elements as JavaScript's own values, flat. */
export function elementsOf({ dtype, data }: HostTensor): (number | bigint | string | boolean)[] {
  if (dtype === 'bool') return Array.from(data as Uint8Array, Boolean);
  return Array.from<number | bigint | string>(dtype === 'float16' ? halvesOf(data) : data);
}

/** JSON has no non-finite numbers, and most of its parsers round integers beyond 2^53. */
export function toJsonElement(element: number | bigint | string | boolean): JsonElement {
  if (typeof element === 'number') return Number.isFinite(element) ? element : String(element);
  if (typeof element !== 'bigint') return element;
  return Number.isSafeInteger(Number(element)) ? Number(element) : String(element);
}
