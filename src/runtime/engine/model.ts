/** Encodes a lowered graph as an ONNX model. */
import { create, toBinary, type MessageInitShape } from '@bufbuild/protobuf';
import {
  AttributeProto_AttributeType as AttributeType,
  ModelProtoSchema,
  type AttributeProtoSchema,
  type TensorProtoSchema,
  type ValueInfoProtoSchema,
} from 'onnx-buf';
import { onnxTypeNumbers } from '../../protocol/dtypes.js';
import { bytesOf, type HostTensor } from '../../protocol/tensor.js';
import type { AttributeValue, Graph, Node, Value } from '../ops/graph.js';
import { defaultOpset, versionsOf, type AttributeKind } from '../ops/signatures.js';

/** What a model declares of an input: its dimensions (null for any size), its very values, or only its dtype. */
export type Declaration = readonly (number | null)[] | HostTensor | undefined;

const utf8 = (text: unknown): Uint8Array<ArrayBuffer> => Buffer.from(text as string);

export function encodeModel({ inputs, nodes, outputs }: Graph, declarations: readonly Declaration[]): Uint8Array {
  const opsets = new Map([['', defaultOpset]]);
  for (const { op, opset } of nodes) opsets.set(domainOf(op), Math.min(opset, opsets.get(domainOf(op)) ?? Infinity));

  const declared = inputs.map((input, position) => ({ input, declaration: declarations[position] }));
  const model = create(ModelProtoSchema, {
    irVersion: 13n,
    opsetImport: [...opsets].map(([domain, version]) => ({ domain, version: BigInt(version) })),
    graph: {
      name: 'eagerd',
      node: nodes.map(encodeNode),
      input: declared.flatMap(({ input, declaration }) =>
        isTensor(declaration) ? [] : encodeValue(input, declaration),
      ),
      initializer: declared.flatMap(({ input, declaration }) =>
        isTensor(declaration) ? encodeTensor(declaration, input.name) : [],
      ),
      output: outputs.map((output) => encodeValue(output, undefined)),
    },
  });
  return toBinary(ModelProtoSchema, model);
}

function isTensor(declaration: Declaration): declaration is HostTensor {
  return declaration !== undefined && 'data' in declaration;
}

function domainOf(op: string): string {
  return versionsOf(op)[0]!.domain;
}

function encodeNode({ op, opset, inputs, outputs, attributes }: Node) {
  const signature = versionsOf(op).findLast(({ since }) => since <= opset)!;
  return {
    opType: op,
    domain: signature.domain,
    input: inputs.map((value) => value?.name ?? ''),
    output: outputs.map((value) => value?.name ?? ''),
    attribute: Object.entries(attributes).map(([name, value]) => ({
      name,
      ...encodeAttribute(signature.attributes[name]!.kind, value),
    })),
  };
}

function encodeAttribute(kind: AttributeKind, value: AttributeValue): MessageInitShape<typeof AttributeProtoSchema> {
  switch (kind) {
    case 'int':
      return { type: AttributeType.INT, i: BigInt(value as number) };
    case 'ints':
      return { type: AttributeType.INTS, ints: (value as number[]).map(BigInt) };
    case 'float':
      return { type: AttributeType.FLOAT, f: value as number };
    case 'floats':
      return { type: AttributeType.FLOATS, floats: value as number[] };
    case 'string':
      return { type: AttributeType.STRING, s: utf8(value) };
    case 'strings':
      return { type: AttributeType.STRINGS, strings: (value as string[]).map(utf8) };
    case 'tensor':
      return { type: AttributeType.TENSOR, t: encodeTensor(value as HostTensor, '') };
    default:
      throw new Error(`An attribute of kind ${kind} passed validation.`);
  }
}

function encodeTensor({ dtype, shape, data }: HostTensor, name: string): MessageInitShape<typeof TensorProtoSchema> {
  const values = Array.isArray(data) ? { stringData: data.map(utf8) } : { rawData: bytesOf(data) };
  return { name, dataType: onnxTypeNumbers[dtype], dims: shape.map(BigInt), ...values };
}

function encodeValue(
  { name, dtype }: Value,
  sizes: readonly (number | null)[] | undefined,
): MessageInitShape<typeof ValueInfoProtoSchema> {
  const dim = sizes?.map((size) =>
    size === null ? {} : { value: { case: 'dimValue' as const, value: BigInt(size) } },
  );
  return {
    name,
    type: { value: { case: 'tensorType', value: { elemType: onnxTypeNumbers[dtype], shape: dim && { dim } } } },
  };
}
