/** A plan as one compiled graph. */
import type { HostTensor } from '../../../protocol/tensor.js';
import type { Graph, Node, Value } from '../../ops/graph.js';
import { defaultOpset } from '../../ops/signatures.js';
import { racesOnThreads } from '../../ops/traits.js';
import { atLowestOpset, checkTrusted } from '../gpu-ops.js';
import type { Gpu } from '../gpu.js';
import { encodeModel, type Declaration } from '../model.js';
import { clusterOptions, CompiledModel } from '../onnxruntime.js';
import type { Plan } from './rehearsal.js';
import type { Member } from './stretch.js';

/** A model must have an output, and ops whose results nobody wants must still run, because they may fail. */
const nothing: Node = {
  op: 'Constant',
  opset: defaultOpset,
  attributes: { value: { dtype: 'float32', shape: [], data: new Float32Array(1) } },
  types: {},
  inputs: [],
  outputs: [{ name: 'nothing', dtype: 'float32' }],
};

export class Cluster {
  readonly nodeCount: number;
  readonly foldedCount: number;
  readonly threads: number;
  /** Runs that succeeded, less those that failed. */
  record = 0;

  /** For each slot, the first one with the same tensor. An Identity is no node. */
  readonly #origins: number[];
  readonly #fed: number[];
  readonly #fetched: number[];
  readonly #graph: Graph;
  readonly #declarations: Declaration[];
  #model: CompiledModel | undefined;

  constructor(
    readonly plan: Plan,
    threads: number,
  ) {
    const { members, facts, wanted, constants } = plan;
    const origins = facts.map((_, slot) => slot);
    const inputs = new Map<number, Value>();
    const made = new Map<number, Value>();
    const nodes: Node[] = [];
    const casted = new Set<string>();
    for (const member of members.filter(({ firstOutput }) => !constants.has(firstOutput))) {
      const { graph } = member.program;
      const taken = member.inputs.map((slot) => origins[slot]!);
      if (graph.nodes[0]!.op === 'Identity') {
        origins[member.firstOutput] = taken[0]!;
        continue;
      }
      for (const [position, slot] of taken.entries()) {
        if (!made.has(slot)) inputs.set(slot, valueIn(slot, graph.inputs[position]!));
      }
      for (const [position, output] of graph.outputs.entries()) {
        const slot = member.firstOutput + position;
        made.set(slot, valueIn(slot, output));
      }
      const own = nodesOf({ ...member, inputs: taken });
      nodes.push(...own.flatMap((node) => apartFromCasts(node, casted)));
      for (const node of own) if (isCast(node)) casted.add(node.outputs[0]!.name);
    }

    this.#origins = origins;
    this.#fed = [...inputs.keys()].filter((slot) => !constants.has(slot));
    this.#fetched = [...new Set(origins.filter((origin, slot) => wanted[slot] && made.has(origin)))];
    this.#declarations = [...inputs.keys()].map((slot) => constants.get(slot) ?? facts[slot]!.shape);
    const outputs = this.#fetched.map((slot) => made.get(slot)!);
    if (outputs.length === 0) {
      nodes.push(nothing);
      outputs.push(nothing.outputs[0]!);
    }
    this.#graph = { inputs: [...inputs.values()], nodes, outputs };
    this.nodeCount = nodes.length;
    this.foldedCount = members.filter(({ firstOutput }) => constants.has(firstOutput)).length;
    this.threads = plan.isThreaded && !nodes.some(({ op }) => racesOnThreads(op)) ? threads : 1;
  }

  async compile(gpu: Gpu | undefined): Promise<void> {
    const graph = gpu ? atLowestOpset(this.#graph) : this.#graph;
    if (gpu) checkTrusted(gpu, graph);
    const bytes = encodeModel(graph, this.#declarations);
    this.#model = await (gpu?.load(bytes, graph.outputs) ?? CompiledModel.load(bytes, this.threads, clusterOptions));
  }

  /** Takes a stretch's values, and gives the tensor of each slot that is wanted. */
  run(values: readonly (HostTensor | undefined)[]): (slot: number) => HostTensor {
    const outputs = this.#model!.run(this.#fed.map((slot) => values[slot]!));
    const made = new Map(this.#fetched.map((slot, position) => [slot, outputs[position]!]));
    return (slot) => {
      const origin = this.#origins[slot]!;
      return made.get(origin) ?? values[origin] ?? this.plan.constants.get(origin)!;
    };
  }

  dispose(): void {
    this.#model?.dispose();
  }
}

function valueIn(slot: number, { dtype }: Value): Value {
  return { name: `slot:${slot}`, dtype };
}

/** A member's lowered nodes, with its inputs and outputs named by slot, and its inner values apart from others'. */
function nodesOf({ program: { graph, lowered }, inputs, firstOutput }: Member): Node[] {
  const ports = new Map([
    ...graph.inputs.map((input, position) => [input.name, valueIn(inputs[position]!, input)] as const),
    ...graph.outputs.map((output, position) => [output.name, valueIn(firstOutput + position, output)] as const),
  ]);
  const renamed = (value: Value | null): Value | null =>
    value && (ports.get(value.name) ?? { ...value, name: `${firstOutput}/${value.name}` });
  return lowered.nodes.map((node) => ({
    ...node,
    inputs: node.inputs.map(renamed),
    outputs: node.outputs.map(renamed),
  }));
}

function isCast({ op }: Node): boolean {
  return op === 'Cast' || op === 'CastLike';
}

/** Even with no optimiser, ONNX Runtime makes one Cast of two in a row, and that can give other values. */
function apartFromCasts(node: Node, casted: ReadonlySet<string>): Node[] {
  const [input, ...others] = node.inputs;
  if (!isCast(node) || !casted.has(input!.name)) return [node];
  const copy = { ...input!, name: `${node.outputs[0]!.name}/input` };
  return [
    { op: 'Identity', opset: node.opset, attributes: {}, types: {}, inputs: [input!], outputs: [copy] },
    { ...node, inputs: [copy, ...others] },
  ];
}
