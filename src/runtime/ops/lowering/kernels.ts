/** Which dtypes ONNX Runtime has a kernel for, and which missing ones an exact cast makes up for. */
import { bitsOf, integerRange, isFloat, isInteger, type Dtype } from '../../../protocol/dtypes.js';
import generated from '../generated/kernels.json' with { type: 'json' };
import type { TypeBindings } from '../graph.js';
import type { Signature } from '../signatures.js';
import { modular, selecting, signless } from '../traits.js';

/** Every combination of these dtypes loads at `opset`. A type variable that allows only one dtype is not listed. */
interface KernelFamily {
  readonly opset: number;
  readonly types: Readonly<Record<string, readonly Dtype[] | undefined>>;
}

export interface Kernel {
  readonly opset: number;
  /** The dtypes to compute in, which may be wider than the ones asked for. */
  readonly types: TypeBindings;
}

const families = generated as Readonly<Record<string, readonly KernelFamily[] | undefined>>;

export const significandBits = { float16: 11, float32: 24, float64: 53 };

const narrowestFirst: readonly Dtype[] = [
  ...(['uint8', 'int8', 'uint16', 'int16', 'uint32', 'int32', 'uint64', 'int64'] as const),
  ...(['float32', 'float64'] as const),
];

export function kernelFor({ name, since }: Signature, types: TypeBindings): Kernel | undefined {
  const candidates = (families[`${name}-${since}`] ?? []).flatMap((family) => fit(name, family, types) ?? []);
  const casts = (kernel: Kernel): number => Object.keys(types).filter((key) => kernel.types[key] !== types[key]).length;
  return candidates.sort((first, second) => casts(first) - casts(second))[0];
}

/** Of an operator's versions. Infinity for one that was never probed, such as those on sequences. */
export function highestOpsetWithKernel(versions: readonly Signature[]): number {
  const opsets = versions.flatMap(({ name, since }) => families[`${name}-${since}`] ?? []).map(({ opset }) => opset);
  return opsets.length > 0 ? Math.max(...opsets) : Infinity;
}

function fit(op: string, family: KernelFamily, wanted: TypeBindings): Kernel | undefined {
  const types: Record<string, Dtype> = {};
  for (const [variable, dtype] of Object.entries(wanted)) {
    const offered = family.types[variable] ?? [dtype];
    const chosen = offered.includes(dtype)
      ? dtype
      : narrowestFirst.find((other) => offered.includes(other) && standsIn(op, other, dtype));
    if (!chosen) return undefined;
    types[variable] = chosen;
  }
  return { opset: family.opset, types };
}

/** Whether `op`, computed in `wide` and cast back, gives exactly what it would in `narrow`. */
function standsIn(op: string, wide: Dtype, narrow: Dtype): boolean {
  if (isInteger(narrow) && isInteger(wide)) {
    if (signless.has(op) && bitsOf(wide) >= bitsOf(narrow)) return true;
    if (modular.has(op) && holds(wide, narrow)) return true;
  }
  return selecting.has(op) && holds(wide, narrow);
}

function holds(wide: Dtype, narrow: Dtype): boolean {
  if (narrow === 'bool') return true;
  if (isFloat(narrow)) return isFloat(wide) && bitsOf(wide) > bitsOf(narrow);
  if (!isInteger(narrow)) return false;
  if (isFloat(wide)) return significandBits[wide] >= bitsOf(narrow);
  if (!isInteger(wide)) return false;
  const [[wideLowest, wideHighest], [lowest, highest]] = [integerRange(wide), integerRange(narrow)];
  return wideLowest <= lowest && wideHighest >= highest;
}
