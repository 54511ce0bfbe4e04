/** What an eager op must pass in order to run on a GPU. */
import { EagerError, invalid } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { opsetsFor } from '../onnx/opsets.js';
import { nodeToProto } from '../onnx/protos.js';
import type { Graph, Node, Value } from '../ops/graph.js';
import { lower } from '../ops/lowering/lower.js';
import type { Rewrite } from '../ops/lowering/rewrite.js';
import { faultOf } from './gpu-faults.js';
import { countOf, reshaped } from './gpu-tensor.js';
import type { Gpu } from './gpu.js';
import { encodeModel } from './model.js';
import { CompiledModel } from './onnxruntime.js';

const providerNames = { cuda: 'CUDA', webgpu: 'WebGPU' };

export function kernelMissing({ settings }: Gpu, predicate: string): EagerError {
  const message = `The ${providerNames[settings.provider]} provider ${predicate}`;
  return new EagerError('UNIMPLEMENTED', message, { reason: 'KERNEL_MISSING' });
}

/** WebGPU's own kernel fails on some shapes when the axis is not the last. */
const plainSoftmax: Rewrite = {
  applies: ({ T }) => T !== 'float64',
  build({ op }, [x], { attributes }) {
    const axes = [attributes.axis as number];
    const powers = op('Exp', [op('Sub', [x, op('ReduceMax', [x, axes])])]);
    return [op('Div', [powers, op('ReduceSum', [powers, axes])])];
  },
};

export function lowerFor({ settings }: Gpu, graph: Graph): Graph {
  const { op, opset, attributes, types } = graph.nodes[0]!;
  const isInner = settings.provider === 'webgpu' && op === 'Softmax' && opset >= 13 && (attributes.axis ?? -1) !== -1;
  return atLowestOpset(lower(graph, isInner && plainSoftmax.applies(types, 1) ? plainSoftmax : undefined));
}

/** GPU kernels trail ONNX's newest opsets, most of which only add dtypes that no tensor here can have. */
export function atLowestOpset(lowered: Graph): Graph {
  const lowest = opsetsFor(lowered.nodes.map(nodeToProto)).get('')!;
  return { ...lowered, nodes: lowered.nodes.map((node) => ({ ...node, opset: Math.min(node.opset, lowest) })) };
}

/** WebGPU's Gemm crashes on a C that is a scalar. */
export function mendForGpu({ op }: Node, inputs: readonly HostTensor[]): readonly HostTensor[] {
  return op === 'Gemm' && inputs[2]?.shape.length === 0 ? inputs.with(2, reshaped(inputs[2], [1])) : inputs;
}

/** Whether loading succeeds. The model is not kept. */
export async function loads(loading: Promise<CompiledModel>): Promise<boolean> {
  const model = await loading.catch(() => undefined);
  model?.dispose();
  return model !== undefined;
}

export function checkTrusted(gpu: Gpu, lowered: Graph): void {
  const dtypesOf = (values: readonly (Value | null)[]) => values.map((value) => value && value.dtype);
  for (const { op, opset, attributes, inputs, outputs } of lowered.nodes) {
    const usage = { op, opset, attributes, inputs: dtypesOf(inputs), outputs: dtypesOf(outputs) };
    const fault = faultOf(gpu.settings.provider, usage);
    if (fault) throw kernelMissing(gpu, `is not trusted with this ${op}: ${fault}.`);
  }
}

/** Throws unless all of the graph runs on the GPU, and runs correctly. */
export async function vetGraph(gpu: Gpu, graph: Graph, lowered: Graph): Promise<void> {
  // It only gives a tensor a second id.
  if (graph.nodes[0]!.op === 'Identity') return;
  checkTrusted(gpu, lowered);
  const bytes = encodeModel(lowered, []);
  // An op that is simply invalid is left to fail when it runs, with its operands in the message.
  if ((await loads(gpu.load(bytes, []))) || !(await loads(CompiledModel.load(bytes, 1)))) return;
  throw kernelMissing(gpu, 'has no kernel for these dtypes and attributes.');
}

/** With no elements to work on, many GPU kernels fail or crash. The CPU's gives the result, which stays in host memory. */
export function hasNothingToRead({ op }: Node, data: readonly HostTensor[]): boolean {
  const isEmpty = (tensor: HostTensor): boolean => countOf(tensor) === 0;
  return op === 'Concat' || op === 'CastLike' ? data.every(isEmpty) : data.some(isEmpty);
}

type Inputs = readonly (HostTensor | undefined)[];

/** The sizes that an operator's indices count along. They take turns, along the indices' last axis. */
function indexedSizes({ op, attributes }: Node, { shape }: HostTensor, indices: HostTensor): readonly number[] {
  const first = Number(attributes.batch_dims ?? 0);
  if (op.endsWith('ND')) return shape.slice(first, first + (indices.shape.at(-1) ?? 0));
  return [shape.at(Number(attributes.axis ?? 0)) ?? Infinity];
}

export function takesIndices(op: string): boolean {
  return /^(Gather|Scatter)/.test(op);
}

/** A kernel on a GPU cannot fail, so one that is given a bad index would quietly use another. */
export function guardGpu(node: Node, [data, indices]: Inputs): void {
  if (!takesIndices(node.op)) return;
  const sizes = indexedSizes(node, data!, indices!);
  const values = indices!.data as Int32Array | BigInt64Array;
  for (let position = 0; position < values.length; position++) {
    const [index, size] = [values[position]!, sizes[position % sizes.length]!];
    if (index < -size || index >= size) throw invalid(`The index ${index} is out of range for a size of ${size}.`);
  }
}
