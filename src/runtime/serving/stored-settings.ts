/**
 * A function's batching settings, as an entry of its model's `metadata_props`. Only the model's outermost fields are
 * looked at, so every other byte stays as it came.
 */
import { create, fromBinary, toBinary } from '@bufbuild/protobuf';
import { BinaryReader } from '@bufbuild/protobuf/wire';
import { ModelProtoSchema } from 'onnx-buf';
import { batching, type Batching } from '../../protocol/served.js';
import { labelled } from '../../protocol/errors.js';
import { parseJson } from '../../protocol/json-input.js';
import { validate } from '../../protocol/validate.js';

const key = 'eagerd.batching';

export function withSettings(onnx: Uint8Array, settings: Batching | undefined): Uint8Array {
  if (!settings) return onnx;
  const metadataProps = [{ key, value: JSON.stringify(settings) }];
  return Buffer.concat([onnx, toBinary(ModelProtoSchema, create(ModelProtoSchema, { metadataProps }))]);
}

/** Takes the entry out of a valid model. */
export function splitSettings(bytes: Uint8Array): { onnx: Uint8Array; settings: Batching | undefined } {
  for (const reader = new BinaryReader(bytes); reader.pos < reader.len;) {
    const start = reader.pos;
    const [field, wireType] = reader.tag();
    reader.skip(wireType, field);
    if (field !== ModelProtoSchema.field.metadataProps.number) continue;
    const [entry] = fromBinary(ModelProtoSchema, bytes.subarray(start, reader.pos)).metadataProps;
    if (entry!.key !== key) continue;
    const [before, after] = [bytes.subarray(0, start), bytes.subarray(reader.pos)];
    const settings = labelled(`The model's metadata "${key}"`, () =>
      validate(batching, parseJson(Buffer.from(entry!.value)), 'Its value'),
    );
    return { onnx: after.length > 0 ? Buffer.concat([before, after]) : before, settings };
  }
  return { onnx: bytes, settings: undefined };
}
