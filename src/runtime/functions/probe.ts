/** Finds out what a node gives, from a model that holds that node alone. */
import type { NodeProto } from 'onnx-buf';
import { dtypeOfOnnxNumber, isFloat } from '../../protocol/dtypes.js';
import { isConcrete } from '../../protocol/ports.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Device } from '../devices/device.js';
import { getOrInsert } from '../maps.js';
import { renameValues } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { opsetsFor } from '../onnx/opsets.js';
import { modelOf, tensorInfo, tensorToProto, untyped } from '../onnx/protos.js';
import { broadcasting, modular, reductions, selecting, shapePreserving } from '../ops/traits.js';
import { infer } from './inference.js';
import { corrected } from './misinferred.js';
import { notesOn } from './notes.js';
import { carriesSizes, measure, refine, SizeCodes } from './size-flow.js';
import { Renumbering } from './symbols.js';
import { smallElements, type Facts, type Traced } from './traced.js';

/** What sizes are computed with. Folding anything else is left to the compiler. */
const foldable = new Set([...broadcasting, ...modular, ...reductions, ...selecting, ...shapePreserving]);
for (const op of ['Constant', 'ConstantOfShape', 'CastLike']) foldable.add(op);

/** Floats decide shapes only as scales and bounds. */
const mostSizingFloats = 16;

/** `inputs` are the values that the node reads. The result has an item for each output that is not skipped. */
export async function probe(device: Device, node: NodeProto, inputs: readonly Traced[]): Promise<Facts[]> {
  const operands = node.input.map((name) => inputs.find((input) => input.name === name));
  const measured = measure(node, operands[0]);
  if (measured) return [measured];

  const outputs = node.output.filter(Boolean);
  const codes = new SizeCodes();
  const folds =
    node.domain === '' &&
    outputs.length === 1 &&
    foldable.has(node.opType) &&
    mayMove(node, inputs) &&
    operands.every(
      (operand, position) => !operand || operand.constant || (operand.sizes && carriesSizes(node, position)),
    );
  const knownOf = (input: Traced): HostTensor | undefined => {
    if (folds) return input.constant ?? codes.encode(input);
    const { constant } = input;
    return constant && (!isFloat(constant.dtype) || constant.data.length <= mostSizingFloats) ? constant : undefined;
  };

  // Names and symbols are numbered, so that like nodes make the very same model, whose answer is cached.
  const names = new Map<string, string>();
  const symbols = new Renumbering();
  const rename = (name: string): string => getOrInsert(names, name, () => `v${names.size}`);
  const { nodes, tensors } = backToTensors(node, inputs);
  const graph = {
    name: 'probe',
    node: nodes.map((each) => changed(renameValues(each, rename), { name: '', docString: '', metadataProps: [] })),
    input: tensors.flatMap((input) =>
      knownOf(input) ? [] : tensorInfo(rename(input.name), input.elementType, symbols.apply(input.dimensions)),
    ),
    initializer: tensors.flatMap((input) => (knownOf(input) ? tensorToProto(knownOf(input)!, rename(input.name)) : [])),
    output: outputs.map((name) => untyped(rename(name))),
  };
  const elementTypes = tensors.map(({ elementType }) => elementType);
  const opsets = opsetsFor(nodes, elementTypes);
  const answer = await infer(device, modelOf(graph, opsets), folds ? smallElements : 0);
  return answer.outputs.map(({ elementType, shape }, position) => {
    const dimensions = corrected(node, operands, position, symbols.undo(shape));
    if (answer.value) return { elementType, dimensions, ...codes.decode(answer.value) };
    const isFinal = isConcrete(dimensions) && operands.every((operand) => !operand || isConcrete(operand.dimensions));
    return {
      elementType,
      dimensions: isFinal || !dtypeOfOnnxNumber(elementType) ? dimensions : refine(node, operands, dimensions),
    };
  });
}

/** Sizes are worked out here wherever their nodes sit. Other work stays on its device. */
function mayMove(node: NodeProto, inputs: readonly Traced[]): boolean {
  const { device, allReduce } = notesOn(node);
  return !allReduce && !(device && inputs.some(({ constant }) => constant && isFloat(constant.dtype)));
}

/** The type of a sequence or a map is not known here, so the nodes that make one come along. */
function backToTensors(last: NodeProto, inputs: readonly Traced[]): { nodes: NodeProto[]; tensors: Traced[] } {
  const [nodes, tensors] = [new Set<NodeProto>(), new Set<Traced>()];
  const visit = (node: NodeProto, read: readonly Traced[]): void => {
    for (const input of read) {
      if (input.elementType !== 0) tensors.add(input);
      else if (!nodes.has(input.producer!.node)) visit(input.producer!.node, input.producer!.inputs);
    }
    nodes.add(node);
  };
  visit(last, inputs);
  const made = new Set([...nodes].flatMap(({ output }) => output));
  return { nodes: [...nodes], tensors: [...tensors].filter(({ name }) => !made.has(name)) };
}
