/** What a GPU provider has a kernel for, but computes wrongly or fails on. docs/gpu.md lists the same. */
import type { Dtype } from '../../protocol/dtypes.js';
import type { Attributes } from '../ops/graph.js';
import type { Provider } from './wire.js';

/** null is an input or output that is skipped, and undefined one whose dtype is not known. */
type Slot = Dtype | null | undefined;

export interface Usage {
  readonly op: string;
  readonly opset: number;
  readonly attributes: Attributes;
  readonly inputs: readonly Slot[];
  readonly outputs: readonly Slot[];
  /** Whether a dtype that is not known may be float16, because its function has such values. */
  readonly hasHalves?: boolean;
  /** These two are for the nodes of functions: an input's rank if it is known and not 0, and a small constant's values. */
  readonly rankAt?: (position: number) => number | undefined;
  readonly constantAt?: (position: number) => readonly number[] | undefined;
}

/** Returns what goes wrong, if anything. */
type Fault = (usage: Usage) => string | false;

const mayBe = (slot: Slot, dtypes: RegExp): boolean => slot === undefined || (slot !== null && dtypes.test(slot));

const onIntegers: Fault = ({ inputs: [first] }) => mayBe(first, /int/) && 'it is inexact on integers';

const withNoAxes: Fault = ({ attributes }) =>
  Boolean(attributes.noop_with_empty_axes) && 'with no axes it returns its input unchanged';

const isHalf = ({ inputs: [first], hasHalves }: Usage): boolean =>
  first === undefined ? Boolean(hasHalves) : first === 'float16';

const inHalves: Fault = (usage) => isHalf(usage) && 'it adds up in float16, and so gets long sums wrong';

const nearZero: Fault = () => 'it loses most of its digits on negative values';

function anyOf(...faults: Fault[]): Fault {
  return (usage) => faults.map((fault) => fault(usage)).find(Boolean) ?? false;
}

/** WebGPU promises a shader eight buffers, and the input takes one. */
const mostSplitOutputs = 7;

const webgpuFaults: Readonly<Record<string, Fault>> = {
  BatchNormalization: ({ attributes, outputs }) =>
    (Boolean(attributes.training_mode) || outputs.length > 1) && 'it has no training mode',
  Conv(usage) {
    const { group = 1, kernel_shape, strides, dilations, pads } = usage.attributes;
    const lengths = [kernel_shape, strides, dilations].map((list) => (list as number[] | undefined)?.length);
    const isVolume = lengths.includes(3) || (pads as number[] | undefined)?.length === 6 || usage.rankAt?.(1) === 5;
    return isVolume && group !== 1 ? 'it has no groups in three dimensions' : inHalves(usage);
  },
  ConvTranspose: inHalves,
  CumSum: inHalves,
  Einsum: inHalves,
  Expand: ({ inputs: [input] }) => mayBe(input, /uint8/) && 'it fails on a uint8 scalar',
  Gemm(usage) {
    const { inputs, rankAt } = usage;
    const mayBeScalar = inputs.length > 2 && inputs[2] !== null && rankAt !== undefined && !rankAt(2);
    return mayBeScalar ? 'it crashes on a scalar C' : inHalves(usage);
  },
  GlobalAveragePool: inHalves,
  MatMul: inHalves,
  MaxPool: ({ outputs }) => outputs.length > 1 && outputs[1] !== null && 'it gives no indices',
  Mish: nearZero,
  Pad: ({ attributes }) => attributes.mode === 'wrap' && 'it wraps wrongly when a pad is negative',
  Pow: onIntegers,
  ReduceL1: withNoAxes,
  ReduceL2: anyOf(onIntegers, withNoAxes, inHalves),
  ReduceLogSum: anyOf(onIntegers, withNoAxes),
  ReduceLogSumExp: () => 'it overflows on large values',
  ReduceMean: anyOf(onIntegers, inHalves),
  ReduceProd: onIntegers,
  ReduceSumSquare: withNoAxes,
  Resize(usage) {
    const { antialias, mode = 'nearest' } = usage.attributes;
    if (antialias) return 'it has no antialiasing';
    if (mode === 'cubic' && isHalf(usage)) return 'its cubic mode fails on float16';
    return mode !== 'nearest' && onIntegers(usage);
  },
  Slice: ({ inputs, constantAt }) =>
    inputs.length > 4 &&
    inputs[4] !== null &&
    !constantAt?.(4)?.every((step) => step > 0) &&
    'it takes the wrong elements when a step is negative',
  Softmax: anyOf(
    inHalves,
    ({ opset, attributes: { axis = opset < 13 ? 1 : -1 }, rankAt }) =>
      axis !== -1 && axis !== (rankAt?.(0) ?? 0) - 1 && 'it fails on some shapes when the axis is not the last',
  ),
  Softplus: nearZero,
  Split: ({ outputs }) => outputs.length > mostSplitOutputs && `it may fail with over ${mostSplitOutputs} outputs`,
  ThresholdedRelu: (usage) => isHalf(usage) && 'it fails on float16',
};

export function faultOf(provider: Provider, usage: Usage): string | undefined {
  if (provider !== 'webgpu' || !Object.hasOwn(webgpuFaults, usage.op)) return undefined;
  return webgpuFaults[usage.op]!(usage) || undefined;
}
