/** What a GPU provider has a kernel for, but computes wrongly or fails on. docs/gpu.md lists the same. */
import type { Dtype } from '../../protocol/dtypes.js';
import type { Attributes } from '../ops/graph.js';
import type { Provider } from './wire.js';

/** null is an input or output that is skipped, and undefined one whose dtype is not known. */
type Slot = Dtype | null | undefined;

export interface Usage {
  readonly op: string;
  readonly attributes: Attributes;
  readonly inputs: readonly Slot[];
  readonly outputs: readonly Slot[];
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

const nearZero: Fault = () => 'it loses most of its digits on negative values';

const inexactOrUnchanged: Fault = (usage) => onIntegers(usage) || withNoAxes(usage);

/** WebGPU promises a shader eight buffers, and the input takes one. */
const mostSplitOutputs = 7;

const webgpuFaults: Readonly<Record<string, Fault>> = {
  BatchNormalization: ({ attributes, outputs }) =>
    (Boolean(attributes.training_mode) || outputs.length > 1) && 'it has no training mode',
  Conv({ attributes: { group = 1, kernel_shape, strides, dilations, pads }, rankAt }) {
    const lengths = [kernel_shape, strides, dilations].map((list) => (list as number[] | undefined)?.length);
    const isVolume = lengths.includes(3) || (pads as number[] | undefined)?.length === 6 || rankAt?.(1) === 5;
    return isVolume && group !== 1 && 'it has no groups in three dimensions';
  },
  Expand: ({ inputs: [input] }) => mayBe(input, /uint8/) && 'it fails on a uint8 scalar',
  Gemm: ({ inputs, rankAt }) =>
    inputs.length > 2 && inputs[2] !== null && rankAt !== undefined && !rankAt(2) && 'it crashes on a scalar C',
  MaxPool: ({ outputs }) => outputs.length > 1 && outputs[1] !== null && 'it gives no indices',
  Mish: nearZero,
  Pad: ({ attributes }) => attributes.mode === 'wrap' && 'it wraps wrongly when a pad is negative',
  Pow: onIntegers,
  ReduceL1: withNoAxes,
  ReduceL2: inexactOrUnchanged,
  ReduceLogSum: inexactOrUnchanged,
  ReduceLogSumExp: () => 'it overflows on large values',
  ReduceMean: onIntegers,
  ReduceProd: onIntegers,
  ReduceSumSquare: withNoAxes,
  Resize(usage) {
    const { antialias, mode = 'nearest' } = usage.attributes;
    if (antialias) return 'it has no antialiasing';
    if (mode === 'cubic' && mayBe(usage.inputs[0], /float16/)) return 'its cubic mode fails on float16';
    return mode !== 'nearest' && onIntegers(usage);
  },
  Slice: ({ inputs, constantAt }) =>
    inputs.length > 4 &&
    inputs[4] !== null &&
    !constantAt?.(4)?.every((step) => step > 0) &&
    'it takes the wrong elements when a step is negative',
  Softmax: ({ attributes: { axis = -1 }, rankAt }) =>
    axis !== -1 && axis !== (rankAt?.(0) ?? 0) - 1 && 'it fails on some shapes when the axis is not the last',
  Softplus: nearZero,
  Split: ({ outputs }) => outputs.length > mostSplitOutputs && `it may fail with over ${mostSplitOutputs} outputs`,
};

export function faultOf(provider: Provider, usage: Usage): string | undefined {
  return (
    (provider === 'webgpu' && Object.hasOwn(webgpuFaults, usage.op) && webgpuFaults[usage.op]!(usage)) || undefined
  );
}
