/** Which ops can join a cluster. Their shapes must follow from their inputs' shapes, and from a few pinned values. */
import { guardReadsValues } from '../../ops/guards.js';
import { lower } from '../../ops/lowering/lower.js';
import { defaultOpset, signatureOf } from '../../ops/signatures.js';
import { dataDependent, isSizingPosition } from '../../ops/traits.js';
import { takesIndices } from '../gpu-ops.js';
import type { Program } from '../programs.js';

/** For each of a program's inputs, whether a cluster holds only for one value of it. null is for an op that runs alone. */
type Pins = readonly boolean[] | null;

const known = new WeakMap<Program, Pins>();

export function pinsOf(program: Program, isOnGpu: boolean): Pins {
  let pins = known.get(program);
  if (pins === undefined) known.set(program, (pins = canJoin(program, isOnGpu) ? pinnedInputs(program) : null));
  return pins;
}

function canJoin({ graph, lowered }: Program, isOnGpu: boolean): boolean {
  const { op, opset, inputs } = graph.nodes[0]!;
  if (dataDependent.has(op) || signatureOf(op, opset).domain !== '') return false;
  // Each run of these needs a look at its inputs first.
  if (isOnGpu && (takesIndices(op) || (op === 'Gemm' && inputs[2]))) return false;
  // The size of strings depends on their values. Between nodes float16 stays float32, and so would not overflow.
  if ([...graph.inputs, ...graph.outputs].some(({ dtype }) => dtype === 'string' || dtype === 'float16')) return false;
  // A model has one opset.
  return (isOnGpu ? lower(graph) : lowered).nodes.every((node) => node.opset === defaultOpset);
}

function pinnedInputs({ graph }: Program): boolean[] {
  const { op, opset, inputs } = graph.nodes[0]!;
  const signature = signatureOf(op, opset);
  return inputs.flatMap((input, position) =>
    input ? isSizingPosition(signature, position) || (position > 0 && guardReadsValues(op)) : [],
  );
}
