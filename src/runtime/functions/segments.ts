/** Runs a function whose nodes sit on several devices: each run of nodes on one device is a call of its own. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { EagerError, quote } from '../../protocol/errors.js';
import type { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { pruned, valuesRead } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { portFromProto, tensorFromProto } from '../onnx/protos.js';
import { allReduce } from '../ops/signatures.js';
import type { Target } from '../placement/placement.js';
import { Callee } from './callee.js';
import { Model } from './model.js';
import { noted, notesOn, type Notes } from './notes.js';

export interface Segment {
  /** undefined is the call's own device. */
  readonly device: string | undefined;
  readonly inputs: readonly string[];
  readonly outputs: readonly string[];
  /** A model, or the reduction of an AllReduce. */
  readonly work: Model | string;
}

export function callInSegments(
  emitter: EagerEmitter,
  callee: Callee,
  inputs: readonly Handle[],
  own: Target,
): Handle[] {
  const { model, label, resultCount } = callee;
  const { placement } = emitter.context.session;
  const values = new Map(model.inputs.map(({ name }, position) => [name, inputs[position]!]));
  const valueOf = (name: string): Handle =>
    values.get(name) ??
    emitter.on(own).resident(tensorFromProto(model.graph.initializer.find((weight) => weight.name === name)!)!);
  for (const segment of (model.segments ??= segmentsOf(model))) {
    const { device, work } = segment;
    const target = device === undefined ? own : placement.find(device);
    const fed = segment.inputs.map(valueOf);
    const whyNot = (position: number) =>
      callee.options.whyNot?.(model.inputs.findIndex(({ name }) => name === segment.inputs[position]));
    const results =
      work instanceof Model
        ? emitter.handedTo(target).call(new Callee(work, label, { whyNot, blame: callee.options.blame }), fed)
        : emitter.on(target).apply(allReduce, fed, { reduction: work }, 1);
    for (const [position, name] of segment.outputs.entries()) values.set(name, results[position]!);
  }
  return model.outputs.map(({ name }, position) => {
    const value = valueOf(name);
    // The tapes have seen a variable's next value as a segment's output, and must not know it when it is read.
    if (position >= resultCount) return emitter.on(undefined, []).fresh(value);
    return inputs.includes(value) ? emitter.on(own).fresh(value) : value;
  });
}

function runTogether(first: Notes, second: Notes): boolean {
  return first.device === second.device && !first.allReduce && !second.allReduce;
}

function segmentsOf({ proto, graph }: Model): Segment[] {
  const runs: NodeProto[][] = [];
  for (const node of graph.node) {
    const last = runs.at(-1);
    if (last && runTogether(notesOn(last[0]!), notesOn(node))) last.push(node);
    else runs.push([node]);
  }
  const lastReaders = new Map(
    runs.flatMap((nodes, position) => nodes.flatMap(valuesRead).map((name) => [name, position])),
  );
  for (const { name } of graph.output) lastReaders.set(name, runs.length);
  const infos = new Map([...graph.valueInfo, ...graph.input, ...graph.output].map((info) => [info.name, info]));
  const weights = new Set(graph.initializer.map(({ name }) => name));
  const declare = (name: string): GraphProto['input'][number] => {
    const info = infos.get(name);
    if (info && portFromProto(info)) return info;
    throw new EagerError('UNIMPLEMENTED', `The value ${quote(name)} is of a type that cannot pass between devices.`);
  };

  return runs.map((nodes, position) => {
    const { device, allReduce: reduction } = notesOn(nodes[0]!);
    const made = new Set(nodes.flatMap(({ output }) => output));
    const inputs = [...new Set(nodes.flatMap(valuesRead))].filter((name) => !made.has(name) && !weights.has(name));
    const outputs = [...made].filter((name) => lastReaders.get(name)! > position);
    // A model has its weights inside it, and an AllReduce must be given one.
    if (reduction) return { device, inputs: nodes[0]!.input, outputs, work: reduction };
    const node = nodes.map((each) => noted(each, { device: undefined }));
    const part = changed(graph, { node, input: inputs.map(declare), output: outputs.map(declare), valueInfo: [] });
    return { device, inputs, outputs, work: new Model(changed(proto, { graph: pruned(part) }), true) };
  });
}
