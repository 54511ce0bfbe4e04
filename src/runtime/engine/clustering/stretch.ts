/** The steps at the front of a lane that could run as one graph, and the key that they share with others of their form. */
import type Denque from 'denque';
import { maximumRank } from '../../../protocol/limits.js';
import { bytesOf, type FixedData, type HostTensor } from '../../../protocol/tensor.js';
import { countOf } from '../gpu-tensor.js';
import { tensorFromWire } from '../pipe.js';
import type { Program, Programs } from '../programs.js';
import type { QueuedStep } from '../queued-step.js';
import type { TensorStore } from '../store.js';
import type { RunFields } from '../wire.js';
import { pinsOf } from './joinable.js';

/** With these, compiling a cluster takes some tens of milliseconds at most. */
const most = { nodes: 512, slots: 1024 };

/** Tensors go by slots, which count them in the order of their first mention. */
export interface Member {
  readonly program: Program;
  readonly inputs: readonly number[];
  readonly firstOutput: number;
}

export interface Surroundings {
  readonly programs: Programs;
  readonly tensors: TensorStore;
  readonly isOnGpu: boolean;
}

export class Stretch {
  /** Puts and runs. Only the runs are members. */
  readonly steps: QueuedStep[] = [];
  readonly members: Member[] = [];
  readonly ids: number[] = [];
  /** The tensors from outside, which include those that are put. */
  readonly values: (HostTensor | undefined)[] = [];
  readonly pinned = new Set<number>();
  readonly key: string;

  readonly #slots = new Map<number, number>();
  /** How many steps beyond the stretch take each tensor, which is Infinity for one that has not been released. */
  readonly #usesLeft: number[] = [];
  readonly #form: (number | string)[] = [];
  #nodeCount = 0;

  /** It ends with its message, since the same program must be cut in the same places however busy the engine is. */
  constructor(
    queue: Denque<QueuedStep>,
    mostMembers: number,
    private readonly surroundings: Surroundings,
  ) {
    const { message, mode } = queue.peekFront()!;
    while (this.members.length < mostMembers) {
      const step = queue.peekAt(this.steps.length);
      if (step?.message !== message || step.mode !== mode || !this.#add(step)) break;
      this.steps.push(step);
    }
    const form = this.#form;
    form.push(mode.clustering!.foldsConstants ? 'folded' : 'plain');
    for (let slot = 0; slot < this.ids.length; slot++) if (!this.values[slot] && this.isWanted(slot)) form.push(slot);
    this.key = form.join();
  }

  /** The tensor that one of its steps puts. */
  given(id: number): HostTensor {
    return this.#outside(id)!;
  }

  isWanted(slot: number): boolean {
    return this.#usesLeft[slot] !== 0;
  }

  #add({ request, message, source }: QueuedStep): boolean {
    if (request.kind === 'put') {
      this.#addInput(request.output, tensorFromWire(request.tensor, message.payload));
      return true;
    }
    const program = request.kind === 'run' && this.surroundings.programs.find(source!);
    const pins = program && pinsOf(program, this.surroundings.isOnGpu);
    if (!pins || !this.#admits(request, program, pins)) return false;

    const inputs = request.inputs.map((id) => this.#slots.get(id) ?? this.#addInput(id, this.#outside(id)!));
    // In the key, a program's number is negative, to tell it from a slot.
    this.#form.push(-1 - program.number);
    for (let position = 0; position < inputs.length; position++) {
      const slot = inputs[position]!;
      this.#usesLeft[slot]!--;
      this.#form.push(slot);
      if (pins[position]) this.#pin(slot);
    }
    this.members.push({ program, inputs, firstOutput: this.ids.length });
    this.#nodeCount += program.lowered.nodes.length;
    request.outputs.forEach((id, position) => this.#addSlot(id, undefined, request.uses[position] ?? Infinity));
    return true;
  }

  #admits({ inputs, outputs }: RunFields, { graph, lowered }: Program, pins: readonly boolean[]): boolean {
    if (this.#nodeCount + lowered.nodes.length > most.nodes) return false;
    if (this.ids.length + inputs.length + outputs.length > most.slots) return false;
    // Such a slice is most often the next batch or time step, whose bounds would make each cluster a new one.
    if (graph.nodes[0]!.op === 'Slice' && this.#outside(inputs[0]!)) return false;
    return inputs.every((id, position) => {
      if (!pins[position]) return this.#slots.has(id) || this.#outside(id) !== undefined;
      const value = this.#outside(id);
      return value !== undefined && value.dtype !== 'string' && countOf(value) <= 2 * maximumRank;
    });
  }

  #outside(id: number): HostTensor | undefined {
    const slot = this.#slots.get(id);
    return slot === undefined ? this.surroundings.tensors.get(id) : this.values[slot];
  }

  #addInput(id: number, value: HostTensor): number {
    this.#form.push(`[${value.shape.join()}]`);
    return this.#addSlot(id, value, Infinity);
  }

  #addSlot(id: number, value: HostTensor | undefined, uses: number): number {
    this.#slots.set(id, this.ids.length);
    this.values.push(value);
    this.#usesLeft.push(uses);
    return this.ids.push(id) - 1;
  }

  #pin(slot: number): void {
    this.pinned.add(slot);
    this.#form.push(`=${Buffer.from(bytesOf(this.values[slot]!.data as FixedData)).toString('base64')}`);
  }
}
