/** Watches a stretch run op by op. Its guards and size checks then hold for every stretch with the same key. */
import { copyOf, elementCount, type HostTensor } from '../../../protocol/tensor.js';
import { reshaping } from '../../ops/traits.js';
import { threadedElements } from '../costs.js';
import { sizeOf } from '../gpu-tensor.js';
import type { TensorFacts } from '../wire.js';
import type { Member, Stretch } from './stretch.js';

/**
 * A cluster cannot be cancelled, or let another lane have a turn, and an op that is larger than this gains nothing by
 * joining one. A constant is copied into the model. A view is an output that an op alone makes with no copy.
 */
const most = { milliseconds: 25, bytes: 64 * 2 ** 20, constantBytes: 16 * 1024, viewBytes: 2 ** 20 };

/** What a stretch's key stands for, with none of its tensors but the constants. */
export interface Plan {
  readonly members: readonly Member[];
  /** These three go by slot. */
  readonly facts: readonly TensorFacts[];
  readonly wanted: readonly boolean[];
  readonly constants: ReadonlyMap<number, HostTensor>;
  readonly isThreaded: boolean;
  readonly milliseconds: number;
  readonly bytes: number;
}

/** Calls back with a plan, or else with how many of the first members could make one. If a step fails it says nothing. */
export function rehearse(stretch: Stretch, foldsConstants: boolean, done: (result: Plan | number) => void): void {
  const { members, values } = stretch;
  const facts = values.map((value) => value && { shape: value.shape, byteLength: sizeOf(value) }) as TensorFacts[];
  const wanted = values.map((value, slot) => !value && stretch.isWanted(slot));
  const constants = new Map<number, HostTensor>();
  if (foldsConstants) for (const slot of stretch.pinned) constants.set(slot, copyOf(values[slot]!));
  const plan = { members, facts, wanted, constants, isThreaded: false, milliseconds: 0, bytes: 0 };
  const usage = process.cpuUsage();
  let isOver = false;

  for (const [index, step] of stretch.steps.filter(({ source }) => source).entries()) {
    const { program, inputs, firstOutput } = members[index]!;
    const { op } = program.graph.nodes[0]!;
    step.onSuccess = (outputs, made, milliseconds) => {
      if (isOver) return;
      facts.splice(firstOutput, made.length, ...made);
      const sizes = [...inputs.map((slot) => facts[slot]!), ...made].map(({ shape }) => elementCount(shape));
      const bytes = op === 'Identity' ? 0 : made.reduce((total, { byteLength }) => total + byteLength, 0);
      plan.milliseconds += milliseconds;
      plan.bytes += bytes;
      plan.isThreaded ||= sizes.reduce((total, size) => total + size) >= threadedElements(op);

      const isConstant = op === 'Shape' || op === 'Size' || inputs.every((slot) => constants.has(slot));
      if (foldsConstants && isConstant && outputs.every((output) => sizeOf(output) <= most.constantBytes)) {
        for (const [position, output] of outputs.entries()) constants.set(firstOutput + position, copyOf(output));
      }
      const isLargeView = reshaping.has(op) && wanted[firstOutput] && bytes > most.viewBytes;
      // The verdict lasts, so time that the machine gave to other processes must not decide it.
      const isSlow = plan.milliseconds > most.milliseconds && cpuMillisecondsSince(usage) > most.milliseconds;
      // Alone, an op on an empty tensor may be mended, or may skip its kernel.
      const isUnfit = sizes.includes(0) || isLargeView || isSlow || plan.bytes > most.bytes;
      isOver = isUnfit || index === members.length - 1;
      if (isOver) done(isUnfit ? index : plan);
    };
  }
}

function cpuMillisecondsSince(usage: NodeJS.CpuUsage): number {
  const { user, system } = process.cpuUsage(usage);
  return (user + system) / 1000;
}
