/** Between our tensors, nodes and ports, and ONNX's messages for them. */
import { create, toBinary, type MessageInitShape } from '@bufbuild/protobuf';
import {
  AttributeProto_AttributeType as AttributeType,
  AttributeProtoSchema,
  ModelProtoSchema,
  NodeProtoSchema,
  TensorProtoSchema,
  ValueInfoProtoSchema,
  type AttributeProto,
  type GraphProtoSchema,
  type ModelProto,
  type NodeProto,
  type TensorProto,
  type ValueInfoProto,
} from 'onnx-buf';
import { dtypeOfOnnxNumber, onnxTypeNumbers, storage, type FixedDtype } from '../../protocol/dtypes.js';
import { invalid, quote } from '../../protocol/errors.js';
import type { Dimension, Port } from '../../protocol/ports.js';
import { bytesOf, elementCount, formatShape, viewAs, type FixedData, type HostTensor } from '../../protocol/tensor.js';
import type { Attributes, AttributeValue, Node } from '../ops/graph.js';
import { versionsOf, type AttributeKind } from '../ops/signatures.js';

export type Opsets = ReadonlyMap<string, number>;
type GraphFields = MessageInitShape<typeof GraphProtoSchema>;

const utf8 = (text: unknown): Uint8Array<ArrayBuffer> => Buffer.from(text as string);
const text = (bytes: Uint8Array): string => Buffer.from(bytes).toString();
const integer = (value: bigint): number | bigint => (Number.isSafeInteger(Number(value)) ? Number(value) : value);

/** The oldest version of the format that has the opset, so that older runtimes read as much as they can. */
function irVersionFor(opset: number): bigint {
  return BigInt(Math.min(Math.max(opset - 12, 10), 13));
}

export function modelOf(graph: GraphFields, opsets: Opsets, irVersion = irVersionFor(opsets.get('')!)): ModelProto {
  const opsetImport = [...opsets].map(([domain, version]) => ({ domain, version: BigInt(version) }));
  return create(ModelProtoSchema, { irVersion, producerName: 'eagerd', opsetImport, graph });
}

export function opsetsOf({ opsetImport }: Pick<ModelProto, 'opsetImport'>): Map<string, number> {
  return new Map(opsetImport.map(({ domain, version }) => [domain, Number(version)]));
}

export function encodeProto(model: ModelProto): Uint8Array {
  return toBinary(ModelProtoSchema, model);
}

export function tensorToProto({ dtype, shape, data }: HostTensor, name: string): TensorProto {
  const values = Array.isArray(data) ? { stringData: data.map(utf8) } : { rawData: bytesOf(data) };
  return create(TensorProtoSchema, { name, dataType: onnxTypeNumbers[dtype], dims: shape.map(BigInt), ...values });
}

/** undefined for a dtype that a session can't hold. The result may share the message's bytes. */
export function tensorFromProto(proto: TensorProto): HostTensor | undefined {
  const dtype = dtypeOfOnnxNumber(proto.dataType);
  if (!dtype) return undefined;
  const shape = proto.dims.map(Number);
  const data = dtype === 'string' ? proto.stringData.map(text) : fixedDataOf(proto, dtype);
  if (data.length === elementCount(shape)) return { dtype, shape, data };
  throw invalid(`The tensor ${quote(proto.name)} has the shape ${formatShape(shape)}, but ${data.length} values.`);
}

function fixedDataOf(proto: TensorProto, dtype: FixedDtype): FixedData {
  if (proto.rawData.length > 0) return viewAs(dtype, proto.rawData);
  switch (dtype) {
    case 'float32':
      return Float32Array.from(proto.floatData);
    case 'float64':
      return Float64Array.from(proto.doubleData);
    case 'int64':
      return BigInt64Array.from(proto.int64Data);
    case 'uint64':
      return BigUint64Array.from(proto.uint64Data);
    case 'uint32':
      return Uint32Array.from(proto.uint64Data, Number);
    default:
      return new storage[dtype](proto.int32Data);
  }
}

/** Without sizes, not even the rank is declared. */
export function tensorInfo(name: string, elemType: number, sizes: readonly Dimension[] | undefined): ValueInfoProto {
  const dim = sizes?.map((size) => {
    if (size === null) return {};
    if (typeof size === 'number' && size >= 2 ** 63) throw invalid(`The size ${size} does not fit int64.`);
    return typeof size === 'string'
      ? { value: { case: 'dimParam' as const, value: size } }
      : { value: { case: 'dimValue' as const, value: BigInt(size) } };
  });
  return create(ValueInfoProtoSchema, {
    name,
    type: { value: { case: 'tensorType', value: { elemType, shape: dim && { dim } } } },
  });
}

export function untyped(name: string): ValueInfoProto {
  return create(ValueInfoProtoSchema, { name });
}

export function portToProto({ name, dtype, shape }: Port): ValueInfoProto {
  return tensorInfo(name, onnxTypeNumbers[dtype], shape);
}

/** undefined for a value that is untyped, or of a type that a session can't hold. */
export function portFromProto(info: ValueInfoProto): Port | undefined {
  const type = info.type?.value;
  const dtype = type?.case === 'tensorType' ? dtypeOfOnnxNumber(type.value.elemType) : undefined;
  return dtype && { name: info.name, dtype, shape: declaredShape(info) };
}

export function declaredShape({ type }: ValueInfoProto): Dimension[] | undefined {
  const tensor = type?.value.case === 'tensorType' ? type.value.value : undefined;
  return tensor?.shape?.dim.map(({ value }): Dimension => {
    // Some exporters write -1 or "?" for a size that they leave open.
    if (value.case === 'dimValue') return value.value < 0n ? null : Number(value.value);
    return value.value && value.value !== '?' ? value.value : null;
  });
}

export function nodeProto(
  opType: string,
  input: readonly string[],
  output: readonly string[],
  fields: Omit<MessageInitShape<typeof NodeProtoSchema>, '$typeName'> = {},
): NodeProto {
  return create(NodeProtoSchema, { opType, input: [...input], output: [...output], ...fields });
}

export function nodeToProto({ op, opset, inputs, outputs, attributes }: Node): NodeProto {
  const signature = versionsOf(op).findLast(({ since }) => since <= opset)!;
  const [input, output] = [inputs, outputs].map((values) => values.map((value) => value?.name ?? ''));
  const attribute = Object.entries(attributes).map(([name, value]) =>
    attributeToProto(name, signature.attributes[name]!.kind, value),
  );
  return nodeProto(op, input!, output!, { domain: signature.domain, attribute });
}

/** For a node in its operator's newest form. */
export function attributesToProto(op: string, attributes: Attributes): AttributeProto[] {
  const declared = versionsOf(op).at(-1)!.attributes;
  return Object.entries(attributes).map(([name, value]) =>
    create(AttributeProtoSchema, attributeToProto(name, declared[name]!.kind, value)),
  );
}

function attributeToProto(
  name: string,
  kind: AttributeKind,
  value: AttributeValue,
): MessageInitShape<typeof AttributeProtoSchema> {
  switch (kind) {
    case 'int':
      return { name, type: AttributeType.INT, i: BigInt(value as number) };
    case 'ints':
      return { name, type: AttributeType.INTS, ints: (value as number[]).map(BigInt) };
    case 'float':
      return { name, type: AttributeType.FLOAT, f: value as number };
    case 'floats':
      return { name, type: AttributeType.FLOATS, floats: value as number[] };
    case 'string':
      return { name, type: AttributeType.STRING, s: utf8(value) };
    case 'strings':
      return { name, type: AttributeType.STRINGS, strings: (value as string[]).map(utf8) };
    case 'tensor':
      return { name, type: AttributeType.TENSOR, t: tensorToProto(value as HostTensor, '') };
    default:
      throw new Error(`An attribute of kind ${kind} passed validation.`);
  }
}

/** Leaves out those that no eager op takes, such as graphs. */
export function attributesFromProto({ attribute }: NodeProto): Attributes {
  const entries = attribute.map((proto) => [proto.name, attributeValueOf(proto)] as const);
  return Object.fromEntries(entries.filter(([, value]) => value !== undefined)) as Attributes;
}

function attributeValueOf(proto: AttributeProto): AttributeValue | undefined {
  switch (proto.type) {
    case AttributeType.INT:
      return integer(proto.i);
    case AttributeType.INTS:
      return proto.ints.map(integer);
    case AttributeType.FLOAT:
      return proto.f;
    case AttributeType.FLOATS:
      return proto.floats;
    case AttributeType.STRING:
      return text(proto.s);
    case AttributeType.STRINGS:
      return proto.strings.map(text);
    case AttributeType.TENSOR:
      return proto.t && tensorFromProto(proto.t);
    default:
      return undefined;
  }
}
