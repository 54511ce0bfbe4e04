/**
 * PyTorch's newer exporter stores buffers, masks, epsilons and exponents as it stores weights. They have gradients, but
 * training them would ruin the model, and the exporter's notes tell them apart.
 */
import type { GraphProto, StringStringEntryProto } from 'onnx-buf';

const signatureKey = 'pkg.torch.export.ExportedProgram.graph_signature';
const kindKey = 'pkg.torch.export.graph_signature.InputSpec.kind';
const foldedFromKey = 'pkg.onnxscript.optimizer.folded_from';

const note = (notes: readonly StringStringEntryProto[], wanted: string) =>
  notes.find(({ key }) => key === wanted)?.value;

/** The names of the initializers that come from no parameter of the PyTorch module. */
export function pytorchConstants(graph: GraphProto): Set<string> {
  const signature = note(graph.metadataProps, signatureKey);
  if (signature === undefined) return new Set();
  const parameters = new Set([...signature.matchAll(/ PARAMETER target='([^']*)'/g)].map(([, name]) => name));
  const notesByValue = new Map(graph.valueInfo.map(({ name, metadataProps }) => [name, metadataProps]));

  const constants = graph.initializer.filter(({ name, dims }) => {
    if (parameters.has(name)) return false;
    const notes = notesByValue.get(name) ?? [];
    const kind = note(notes, kindKey);
    if (kind !== undefined) return kind !== 'PARAMETER';
    // It is a list as Python prints one.
    const sources = note(notes, foldedFromKey)?.split("'");
    // A weight that was fused with a normalisation has no notes, and nor has a number from the module's code.
    return sources ? !sources.some((source) => parameters.has(source)) : dims.length === 0;
  });
  return new Set(constants.map(({ name }) => name));
}
