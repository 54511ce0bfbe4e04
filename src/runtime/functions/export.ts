/** Makes a self-contained ONNX model of a function. */
import type { GraphProto } from 'onnx-buf';
import { onnxTypeNumbers } from '../../protocol/dtypes.js';
import { EagerError, exhausted, invalid } from '../../protocol/errors.js';
import { maximumWeightBytes } from '../../protocol/limits.js';
import { byteLengthOf } from '../../protocol/tensor.js';
import type { Context } from '../commands/context.js';
import { allValueNames, namer, pruned } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { attributesToProto, encodeProto, nodeProto, tensorToProto } from '../onnx/protos.js';
import { tensorFromBare } from '../ops/operands.js';
import type { GraphFunction } from './function.js';
import { valueOf } from './invoke.js';
import { notesOn, unplaced } from './notes.js';

/** Variables become constants, with their values at this point. A model has no state, so assignments are left out. */
export async function exportFunction(exported: GraphFunction, caller: Context): Promise<Uint8Array> {
  const { model, inputs, outputs, captures, draws, source } = exported;
  if (outputs.length === 0) throw invalid('It has no output, and a model cannot hold its assignments.');
  const context = caller.in(undefined);
  const values = await context.fetch(captures.map((capture) => valueOf(capture, context)));
  if (source) return source;
  const weightBytes = values.reduce((total, value) => total + byteLengthOf(value), model.weightBytes);
  if (weightBytes > maximumWeightBytes) {
    throw exhausted(`Its weights take ${weightBytes} bytes, and one ONNX file holds ${maximumWeightBytes}.`);
  }

  const hidden = model.inputs.slice(inputs.length).map(({ name }) => name);
  const graph = changed(model.graph, {
    input: model.graph.input.slice(0, inputs.length),
    output: model.graph.output.slice(0, outputs.length),
    initializer: [
      ...model.graph.initializer,
      ...values.map((value, position) => tensorToProto(value, hidden[position]!)),
    ],
  });
  const whole = pruned(draws ? drawingKey(graph, hidden.at(-1)!) : graph);
  if (whole.node.some((node) => notesOn(node).allReduce))
    throw new EagerError('UNIMPLEMENTED', 'ONNX has no AllReduce.');
  return encodeProto(changed(model.proto, { graph: unplaced(whole) }));
}

const keyBits = 52;

/** Makes the key of coin tosses. Dropout is the one random operator that ONNX Runtime runs at every opset. */
function drawingKey(graph: GraphProto, key: string): GraphProto {
  const fresh = namer([key, ...allValueNames(graph)]);
  const named = (part: string) => fresh(`${key}.${part}`);
  const [powers, ratio, training] = [named('powers'), named('ratio'), named('training')];
  const [dropped, mask, bits, sum] = [named('dropped'), named('mask'), named('bits'), named('sum')];
  const castTo = (to: number) => ({ attribute: attributesToProto('Cast', { to }) });
  const powersOfTwo = Array.from({ length: keyBits }, (_, bit) => 2 ** bit);
  const initializer = [
    tensorToProto(tensorFromBare(powersOfTwo, ['float64']), powers),
    tensorToProto(tensorFromBare(0.5, ['float32']), ratio),
    tensorToProto(tensorFromBare(true, ['bool']), training),
  ];
  const node = [
    nodeProto('Dropout', [powers, ratio, training], [dropped, mask]),
    nodeProto('Cast', [mask], [bits], castTo(onnxTypeNumbers.float64)),
    nodeProto('MatMul', [bits, powers], [sum]),
    nodeProto('Cast', [sum], [key], castTo(onnxTypeNumbers.uint64)),
  ];
  return changed(graph, { node: [...node, ...graph.node], initializer: [...graph.initializer, ...initializer] });
}
