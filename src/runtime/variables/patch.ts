/** A change to some rows of a value. The server and the engines each apply it to their own copy. */
import { widthOf } from '../../protocol/dtypes.js';
import { bytesOf, copyOf, elementCount, viewAs, type FixedData, type HostTensor } from '../../protocol/tensor.js';

export interface Patch {
  readonly values: HostTensor;
  /** Where the rows go. With none, they are appended. */
  readonly rows: readonly number[] | undefined;
}

/** Room for more rows, so that appending one does not copy the rest each time. */
const growth = 1.25;

/** How far each buffer with room is filled. Only the value that reaches that far may grow into the rest. */
const filledBytes = new WeakMap<ArrayBufferLike, number>();

/** Leaves `value` as it is, unless the caller says that nothing else can see its bytes. */
export function applyPatch(value: HostTensor, { values, rows }: Patch, exclusive: boolean): HostTensor {
  if (!rows) return append(value, values);
  const patched = exclusive ? value : copyOf(value);
  const width = elementCount(value.shape.slice(1));
  const [target, source] = [patched.data, values.data] as [unknown[], unknown[]];
  for (const [position, row] of rows.entries()) {
    for (let column = 0; column < width; column++) target[row * width + column] = source[position * width + column];
  }
  return patched;
}

function append({ dtype, shape: [rows, ...rest], data }: HostTensor, added: HostTensor): HostTensor {
  const shape = [rows! + added.shape[0]!, ...rest];
  if (dtype === 'string') return { dtype, shape, data: (data as string[]).concat(added.data as string[]) };

  const [old, more] = [bytesOf(data as FixedData), bytesOf(added.data as FixedData)];
  const length = old.length + more.length;
  let { buffer } = old;
  if (filledBytes.get(buffer) !== old.length || buffer.byteLength < length) {
    const width = widthOf(dtype);
    buffer = new ArrayBuffer(Math.ceil((length * growth) / width) * width);
    new Uint8Array(buffer).set(old);
  }
  const bytes = new Uint8Array(buffer, 0, length);
  bytes.set(more, old.length);
  filledBytes.set(buffer, length);
  return { dtype, shape, data: viewAs(dtype, bytes) };
}
