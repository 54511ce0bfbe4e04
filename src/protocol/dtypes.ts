/** The typed array that stores each fixed-width dtype. float16 is held as its raw bits. */
export const storage = {
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
  bool: Uint8Array,
} as const;

export type FixedDtype = keyof typeof storage;
export type Dtype = FixedDtype | 'string';
export type FloatDtype = Extract<Dtype, `float${string}`>;
export type IntegerDtype = Extract<Dtype, `${string}int${string}`>;

export const dtypes = [...Object.keys(storage), 'string'] as readonly Dtype[];

/** ONNX's `TensorProto.DataType` numbers. */
export const onnxTypeNumbers: Readonly<Record<Dtype, number>> = {
  float32: 1,
  uint8: 2,
  int8: 3,
  uint16: 4,
  int16: 5,
  int32: 6,
  int64: 7,
  string: 8,
  bool: 9,
  float16: 10,
  float64: 11,
  uint32: 12,
  uint64: 13,
};

export function dtypeOfOnnxNumber(number: unknown): Dtype | undefined {
  return dtypes.find((dtype) => onnxTypeNumbers[dtype] === number);
}

export function isFloat(dtype: Dtype): dtype is FloatDtype {
  return dtype.startsWith('float');
}

export function isInteger(dtype: Dtype): dtype is IntegerDtype {
  return dtype.includes('int');
}

/** The bytes of one element. */
export function widthOf(dtype: FixedDtype): number {
  return storage[dtype].BYTES_PER_ELEMENT;
}

export function bitsOf(dtype: FixedDtype): number {
  return widthOf(dtype) * 8;
}

export function integerRange(dtype: IntegerDtype): [lowest: bigint, highest: bigint] {
  const count = 1n << BigInt(bitsOf(dtype));
  return dtype.startsWith('u') ? [0n, count - 1n] : [-count / 2n, count / 2n - 1n];
}
