/** Joins calls' tensors along their first dimension, and splits the results again. */
import { invalid, quote } from '../../protocol/errors.js';
import type { Port } from '../../protocol/ports.js';
import { bytesOf, formatShape, viewAs, type FixedData, type HostTensor } from '../../protocol/tensor.js';
import type { GraphFunction } from '../functions/function.js';
import { allNodes } from '../onnx/graphs.js';

/** Their results' sizes follow from the values, and may equal the batch's by chance. */
const selecting = new Set(['Compress', 'NonMaxSuppression', 'NonZero', 'Unique']);

/** Refuses a function whose signature shows that its rows are not calls. */
export function checkBatchable({ inputs, outputs, model }: GraphFunction): void {
  const refuse = (why: string): never => {
    throw invalid(
      `It can't be batched, because ${why}. Every input and output needs an open first size, for the batch.`,
    );
  };
  if (inputs.length === 0) refuse('it has no inputs');
  const batchSizes = new Set(inputs.map(({ shape }) => shape?.[0]).filter((size) => typeof size === 'string'));
  const selection = [...allNodes(model.proto.graph!.node)].find(({ opType }) => selecting.has(opType));
  const check = (kind: 'input' | 'output', { name, shape }: Port): void => {
    const [first, ...rest] = shape ?? [null];
    const isBatch = (size: unknown): boolean => batchSizes.has(size as string);
    if (first === undefined || typeof first === 'number' || rest.some(isBatch)) {
      refuse(`its ${kind} ${quote(name)} has the shape ${formatShape(shape!.map((size) => size ?? 'null'))}`);
    }
    if (kind === 'output' && selection && !isBatch(first)) {
      refuse(`the first size of its output ${quote(name)} may follow from ${selection.opType}`);
    }
  };
  for (const port of inputs) check('input', port);
  for (const port of outputs) check('output', port);
}

/** The first size that all the tensors share, or 0. */
export function rowsOf(tensors: readonly HostTensor[]): number {
  const rows = tensors[0]?.shape[0] ?? 0;
  return tensors.every(({ shape }) => shape[0] === rows) ? rows : 0;
}

/** Equal for lists of tensors that can be joined. */
export function rowLayoutOf(tensors: readonly HostTensor[]): string {
  return tensors.map(({ dtype, shape }) => `${dtype} ${shape.slice(1).join()}`).join(';');
}

export function joinRows(parts: readonly HostTensor[]): HostTensor {
  const { dtype, shape } = parts[0]!;
  const rows = parts.reduce((total, part) => total + part.shape[0]!, 0);
  const data =
    dtype === 'string'
      ? parts.flatMap((part) => part.data as string[])
      : viewAs(dtype, Buffer.concat(parts.map((part) => bytesOf(part.data as FixedData))));
  return { dtype, shape: shape.with(0, rows), data };
}

export function sliceRows({ dtype, shape, data }: HostTensor, first: number, count: number): HostTensor {
  const width = data.length / shape[0]!;
  return { dtype, shape: shape.with(0, count), data: data.slice(first * width, (first + count) * width) };
}
