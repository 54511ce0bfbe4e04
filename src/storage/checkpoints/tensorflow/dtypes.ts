import { widthOf, type Dtype } from '../../../protocol/dtypes.js';
import { restoredDtype } from '../pieces.js';

export interface StoredType {
  readonly name: string;
  /** What it is restored as, if it can be. */
  readonly dtype?: Dtype | undefined;
  /** The bytes of an element, if it is restored and they are fixed. */
  readonly width?: number;
}

/** TensorFlow's `DataType`, whose numbers start at 1. */
// prettier-ignore
const names = [
  'float32', 'float64', 'int32', 'uint8', 'int16', 'int8', 'string', 'complex64', 'int64', 'bool',
  'qint8', 'quint8', 'qint32', 'bfloat16', 'qint16', 'quint16', 'uint16', 'complex128', 'float16', 'resource',
  'variant', 'uint32', 'uint64', 'float8_e5m2', 'float8_e4m3fn', 'float8_e4m3fnuz', 'float8_e4m3b11fnuz',
  'float8_e5m2fnuz', 'int4', 'uint4', 'int2', 'uint2',
];

const types = names.map((name): StoredType => {
  const dtype = restoredDtype(name);
  if (dtype === undefined || dtype === 'string') return { name, dtype };
  return { name, dtype, width: name === 'bfloat16' ? 2 : widthOf(dtype) };
});

export function typeOfNumber(number: number): StoredType {
  return types[number - 1] ?? { name: `tensorflow_dtype_${number}` };
}
