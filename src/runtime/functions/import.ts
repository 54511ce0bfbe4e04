/** Makes a function of an ONNX model. */
import type { ModelProto } from 'onnx-buf';
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Context } from '../commands/context.js';
import { ask, type Device } from '../devices/device.js';
import { checkBoundary } from '../onnx/boundary.js';
import { changed } from '../onnx/messages.js';
import { portFromProto, tensorInfo } from '../onnx/protos.js';
import { readModel } from '../onnx/read-model.js';
import type { ReadExternal } from '../onnx/weights.js';
import { GraphFunction, type Capture } from './function.js';
import { infer } from './inference.js';
import { isRandomNode, keyed } from './keyed.js';
import { Model } from './model.js';
import { atNode } from './node-errors.js';
import { guardModel } from './model-guards.js';
import { unplaced } from './notes.js';
import { withTrainableInputs } from './trainable.js';

export interface ImportOptions {
  readExternal?: ReadExternal | undefined;
  training?:
    | { patterns: readonly string[] | undefined; makeVariables(weights: ReadonlyMap<string, HostTensor>): Capture[] }
    | undefined;
}

/** Takes `bytes` over. The model is compiled at once, so that one that cannot run is refused here. */
export async function importFunction(
  bytes: Uint8Array,
  context: Context,
  { readExternal, training }: ImportOptions = {},
): Promise<GraphFunction> {
  const device = context.session.devices[0];
  const { proto: read, unchanged } = await context.waitFor(readModel(bytes, readExternal));
  const proto = changed(read, { graph: unplaced(read.graph!) });
  if (context.session.forTask !== undefined) return asItIs(new Model(proto, false));
  guardModel(proto);
  const inputCount = proto.graph!.input.length;
  const trained = training && withTrainableInputs(proto.graph!, training.patterns);
  const draws = proto.graph!.node.some(isRandomNode);

  const prepare = async (): Promise<[declared: Model, runnable: Model]> => {
    const given = trained ? changed(proto, { graph: trained.graph }) : proto;
    const declared = new Model(await withTypedOutputs(given, device), false);
    const model = draws ? await keyed(declared, device, context.session.draws) : declared;
    await ask(device, { kind: 'compile', model }).catch((error: unknown) => {
      model.unload();
      throw error;
    });
    return [declared, model];
  };
  const [declared, model] = await context.waitFor(prepare()).catch((error: unknown) => {
    throw error instanceof EagerError ? atNode(proto.graph!.node, error) : error;
  });

  let captures: Capture[];
  try {
    captures = trained ? training.makeVariables(trained.weights) : [];
  } catch (error) {
    model.unload();
    throw error;
  }
  const [inputs, outputs] = [declared.inputs.slice(0, inputCount), declared.outputs];
  const callable = { model, inputs, outputs, captures, updates: [], draws, sizesAreLinked: false };
  return new GraphFunction(callable, unchanged && captures.length === 0 ? bytes : undefined);
}

/** Another task has prepared its model already, and the first call compiles it. */
function asItIs(model: Model): GraphFunction {
  const { inputs, outputs } = model;
  if (![...inputs, ...outputs].every(Boolean))
    throw invalid("A task's model must declare the type of every input and output.");
  return new GraphFunction({ model, inputs, outputs, captures: [], updates: [], draws: false, sizesAreLinked: false });
}

/** A model may leave its outputs' types and shapes to inference. */
async function withTypedOutputs(proto: ModelProto, device: Device): Promise<ModelProto> {
  const graph = proto.graph!;
  if (graph.output.every((info) => portFromProto(info)?.shape)) return proto;
  const { outputs } = await infer(device, proto);
  const output = graph.output.map(({ name }, position) =>
    tensorInfo(name, outputs[position]!.elementType, outputs[position]!.shape),
  );
  const typed = changed(graph, { output });
  checkBoundary(typed);
  const untyped = output.find((info) => !portFromProto(info));
  if (untyped)
    throw new EagerError(
      'UNIMPLEMENTED',
      `The output ${quote(untyped.name)} is not a tensor, and a session holds only tensors.`,
    );
  return changed(proto, { graph: typed });
}
