/** Looks inside a function: lists its nodes and values, and cuts a part out. */
import type { FunctionSignature } from '../../protocol/commands.js';
import { dtypeOfOnnxNumber } from '../../protocol/dtypes.js';
import { invalid, quote, unknownName } from '../../protocol/errors.js';
import type { Port } from '../../protocol/ports.js';
import { findRepeat } from '../../protocol/repeats.js';
import { didYouMean } from '../../protocol/suggest.js';
import type { Device } from '../devices/device.js';
import { allValueNames, namer, pruned, valuesDefined, valuesRead } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { portToProto } from '../onnx/protos.js';
import type { Callable } from './function.js';
import { GraphBuilder } from './graph-builder.js';
import { inlineModel } from './inline.js';
import { Model, type Derived } from './model.js';
import { publicShape } from './symbols.js';

type Value = NonNullable<FunctionSignature['values']>[number];

interface Values extends Derived {
  readonly values: ReadonlyMap<string, Value>;
}

async function valuesOf(model: Model, device: Device): Promise<ReadonlyMap<string, Value>> {
  const known = model.findDerived<Values>('values');
  if (known) return known.values;
  const builder = new GraphBuilder(device);
  const inputs = model.inputs.map((port) => builder.inputLike(port));
  const { scope } = await inlineModel(builder, model, inputs);
  const values = [...valuesDefined(model.graph)].map((name): [string, Value] => {
    const value = scope.get(name);
    return [name, { name, dtype: dtypeOfOnnxNumber(value?.elementType), shape: publicShape(value?.dimensions) }];
  });
  return model.keepDerived<Values>('values', { model: undefined, values: new Map(values) }).values;
}

export async function anatomyOf(
  { model }: Callable,
  device: Device,
): Promise<Pick<FunctionSignature, 'nodes' | 'values'>> {
  const nodes = model.graph.node.map(({ name, opType, domain, input, output }) => ({
    name,
    op: opType,
    domain: domain || undefined,
    inputs: input.map((value) => value || null),
    outputs: output.map((value) => value || null),
  }));
  return { nodes, values: [...(await valuesOf(model, device)).values()] };
}

/** The part makes no assignments. Its inputs are the chosen values, and then the whole's that it still needs. */
export async function cut(
  whole: Callable,
  from: readonly string[],
  to: readonly string[],
  device: Device,
): Promise<Callable> {
  const { model } = whole;
  const values = await valuesOf(model, device);
  const [chosen, outputs] = [portsFor('inputs', from, values), portsFor('outputs', to, values)];
  const isChosen = new Set(from);
  // A node may be needed for one output while another is now an input.
  const fresh = namer(allValueNames(model.graph));
  const graph = pruned(
    changed(model.graph, {
      node: model.graph.node.map((node) =>
        changed(node, { output: node.output.map((name) => (isChosen.has(name) ? fresh(name) : name)) }),
      ),
      input: chosen.map(portToProto),
      output: outputs.map(portToProto),
      valueInfo: [...model.graph.valueInfo, ...model.graph.output],
    }),
  );

  const read = new Set([...to, ...graph.node.flatMap(valuesRead)]);
  const kept = model.inputs.map(({ name }) => read.has(name) && !isChosen.has(name));
  const input = [...graph.input, ...model.graph.input.filter((_, position) => kept[position])];
  return {
    model: new Model(changed(model.proto, { graph: changed(graph, { input }) }), model.isTraced),
    inputs: [...chosen, ...whole.inputs.filter((_, position) => kept[position])],
    outputs,
    captures: whole.captures.filter((_, position) => kept[whole.inputs.length + position]),
    updates: [],
    draws: whole.draws && kept.at(-1)!,
    sizesAreLinked: whole.sizesAreLinked,
  };
}

function portsFor(field: string, names: readonly string[], values: ReadonlyMap<string, Value>): Port[] {
  const twice = findRepeat(names);
  if (twice !== undefined) throw invalid(`"${field}" has ${quote(twice)} twice.`);
  return names.map((name) => {
    const value = values.get(name);
    if (!value) {
      const message = `It has no value ${quote(name)}.${didYouMean(name, values.keys())} function.describe lists them.`;
      throw unknownName(name, message);
    }
    if (!value.dtype) throw invalid(`The value ${quote(name)} is of a type that a session can't hold.`);
    return { ...value, dtype: value.dtype };
  });
}
