import { widthOf, type FixedDtype } from '../../protocol/dtypes.js';
import { byteLengthOf, elementCount, type FixedData, type HostTensor, type Shape } from '../../protocol/tensor.js';

/** Memory on a GPU. It is freed with its last reference. */
export interface GpuBuffer {
  /** What the binding knows it by. */
  readonly native: unknown;
  read(tensor: GpuTensor): FixedData;
  claim(): void;
  release(): void;
}

/** It can stand wherever a host tensor does, but using its `data` waits for the GPU and copies every byte. */
export class GpuTensor implements HostTensor {
  readonly byteLength: number;

  constructor(
    readonly dtype: FixedDtype,
    readonly shape: Shape,
    readonly buffer: GpuBuffer,
  ) {
    this.byteLength = elementCount(shape) * widthOf(dtype);
  }

  get data(): FixedData {
    return this.buffer.read(this);
  }
}

/** This and the functions below leave a tensor's values where they are. */
export function countOf(tensor: HostTensor): number {
  return tensor instanceof GpuTensor ? elementCount(tensor.shape) : tensor.data.length;
}

export function sizeOf(tensor: HostTensor): number {
  return tensor instanceof GpuTensor ? tensor.byteLength : byteLengthOf(tensor);
}

export function reshaped(tensor: HostTensor, shape: Shape): HostTensor {
  return tensor instanceof GpuTensor ? new GpuTensor(tensor.dtype, shape, tensor.buffer) : { ...tensor, shape };
}

export function totalSize(tensors: readonly HostTensor[]): number {
  return tensors.reduce((total, tensor) => total + sizeOf(tensor), 0);
}
