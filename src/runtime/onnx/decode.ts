/** From a caller's bytes to a model's message, or to an error that says what the bytes are instead. */
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type GraphProto, type ModelProto } from 'onnx-buf';
import { EagerError, exhausted, invalid } from '../../protocol/errors.js';
import { survey } from './survey.js';

/** Protocol Buffers' own limit for one message, which is how ONNX Runtime is given a model. */
export const maximumModelBytes = 2 ** 31 - 1;

export const modelTooLarge = () => exhausted('A model may hold at most 2 GiB, with its external data and functions.');

/** ONNX Runtime takes any bytes with this mark for a model in its other format. */
const runtimeFormat = /^.{4}ORTM/s;

/** How the files begin that are sent by mistake. */
const lookalikes: readonly (readonly [start: RegExp, what: string])[] = [
  [/^version https:\/\/git-lfs/, 'a Git LFS pointer. Run "git lfs pull" to get the file that it stands for'],
  [/^PK/, 'a zip archive, such as a PyTorch or Keras checkpoint. Export the model to ONNX first'],
  [/^\x80.[\x95c}]/s, 'a Python pickle. Export the model to ONNX first'],
  [/^\x89HDF/, 'an HDF5 file. Export the model to ONNX first'],
  [/^.\x8b/, 'compressed with gzip. Unpack it first'],
  [/^.{8}\{"/s, 'a safetensors file, which holds weights and no graph'],
  [/^.{4}TFL3/s, 'a TensorFlow Lite model'],
  [runtimeFormat, "in ONNX Runtime's own format. Send the .onnx file that it was made from"],
  [/^\s*[{["]/, "JSON. Send the .onnx file's own bytes"],
  [/^\s*</, 'HTML or XML, perhaps the page of a failed download'],
  [/^--.*\r\ncontent-disposition/i, "a multipart form. Send the .onnx file's own bytes"],
  [/^C[A-Za-z0-9+/]{15}/, "base64 text. Send the .onnx file's own bytes"],
];

const startOf = (bytes: Uint8Array): string => Buffer.from(bytes.subarray(0, 200)).toString('latin1');

export function hasRuntimeFormatMark(bytes: Uint8Array): boolean {
  return runtimeFormat.test(startOf(bytes));
}

/** The result shares its tensors' bytes with `bytes`. */
export function decodeModel(bytes: Uint8Array): ModelProto & { graph: GraphProto } {
  if (bytes.length === 0) throw invalid('The model is empty. Send the bytes of an .onnx file.');
  if (bytes.length > maximumModelBytes) throw modelTooLarge();
  let problem = 'it has no graph, so it is truncated or in another format';
  try {
    survey(ModelProtoSchema, bytes);
    // Unknown fields are dropped, so that ONNX Runtime sees nothing that was not checked here.
    const model = fromBinary(ModelProtoSchema, bytes, { readUnknownFields: false });
    if (model.graph) return Object.assign(model, { graph: model.graph });
  } catch (error) {
    if (error instanceof EagerError) throw error;
    problem = 'it is truncated, damaged or in another format';
  }
  const lookalike = lookalikes.find(([start]) => start.test(startOf(bytes)));
  throw invalid(`This is not a valid ONNX model: ${lookalike ? `it is ${lookalike[1]}` : problem}.`);
}
