/** Makes every tensor in a model whole: dense, with its own bytes, and with as many values as its shape says. */
import {
  AttributeProto_AttributeType as AttributeType,
  TensorProto_DataLocation as DataLocation,
  TensorProto_DataType as DataType,
  type AttributeProto,
  type GraphProto,
  type ModelProto,
  type NodeProto,
  type SparseTensorProto,
  type TensorProto,
} from 'onnx-buf';
import { storage, widthOf } from '../../protocol/dtypes.js';
import { EagerError, invalid, quote, within } from '../../protocol/errors.js';
import { bytesOf, elementCount, formatShape } from '../../protocol/tensor.js';
import { maximumModelBytes, modelTooLarge } from './decode.js';
import { allNodes, subgraphsOf } from './graphs.js';
import { tensorFromProto, tensorToProto } from './protos.js';

/** Reads from a file that lies beside the model. */
export type ReadExternal = (location: string, offset: number, length: number) => Promise<Uint8Array>;

/** A count of the bytes that a model has grown to, which throws before one too many is allocated. */
export type Grow = (bytes: number) => void;

export function growthFrom(size: number): Grow {
  return (bytes) => {
    size += bytes;
    if (size > maximumModelBytes) throw modelTooLarge();
  };
}

/** ONNX's name for each of its element types holds the width, but for these. */
const unspokenBits: Readonly<Record<string, number>> = { FLOAT: 32, DOUBLE: 64, BOOL: 8 };

function shapeOf(name: string, dims: readonly bigint[]): number[] {
  const shape = dims.map(Number);
  if (shape.some((size) => size < 0)) throw invalid(`The tensor ${quote(name)} has the shape ${formatShape(shape)}.`);
  return shape;
}

export function rawLengthOf({ name, dataType, dims }: TensorProto): number {
  const type = DataType[dataType] ?? '';
  const bits = unspokenBits[type] ?? Number(/\d+/.exec(type)?.[0]);
  if (!bits) throw invalid(`The tensor ${quote(name)} has an element type, ${type || dataType}, with no fixed width.`);
  return Math.ceil((elementCount(shapeOf(name, dims)) * bits) / 8);
}

function checkRawLength(tensor: TensorProto, found: number): void {
  const needed = rawLengthOf(tensor);
  if (found === needed) return;
  const shape = formatShape(tensor.dims);
  throw invalid(`The tensor ${quote(tensor.name)} needs ${needed} bytes for its shape ${shape}, but has ${found}.`);
}

function checkValueCount(tensor: TensorProto): void {
  if (tensor.rawData.length > 0) return checkRawLength(tensor, tensor.rawData.length);
  // These are called only for their checks.
  shapeOf(tensor.name, tensor.dims);
  tensorFromProto(tensor);
}

/** Changes the model in place. Returns whether any of its data was in another file. */
export async function completeWeights(model: ModelProto, grow: Grow, readExternal?: ReadExternal): Promise<boolean> {
  const defaults = model.functions.flatMap(({ attributeProto }) => attributeProto);
  // A function's default may be a graph, with tensors of its own.
  const holders = [{ attribute: defaults } as NodeProto, ...model.functions.flatMap(({ node }) => node)];
  const nodes = allNodes([...holders, ...model.graph!.node]);
  const graphs = [model.graph!, ...nodes.flatMap(subgraphsOf)];
  const attributes = nodes.flatMap(({ attribute }) => attribute);
  attributes.forEach(checkOneGraphField);

  const tensors = tensorsIn(graphs, attributes);
  const external = tensors.filter(({ dataLocation }) => dataLocation === DataLocation.EXTERNAL);
  for (const tensor of external) grow(rawLengthOf(tensor));
  for (const tensor of external) await inline(tensor, readExternal);
  for (const tensor of tensors) {
    tensor.externalData = [];
    checkValueCount(tensor);
  }

  for (const graph of graphs) {
    for (const sparse of graph.sparseInitializer.splice(0)) graph.initializer.push(densify(sparse, grow));
  }
  for (const { opType, attribute } of nodes) {
    const [first] = attribute;
    if (opType !== 'Constant' || !first?.sparseTensor) continue;
    const t = densify(first.sparseTensor, grow);
    Object.assign(first, { name: 'value', type: AttributeType.TENSOR, t, sparseTensor: undefined });
  }
  return external.length > 0;
}

/** Whatever walks a model looks at only one of the two. */
function checkOneGraphField({ name, g, graphs }: AttributeProto): void {
  if (g && graphs.length > 0) throw invalid(`The attribute ${quote(name)} holds both a graph and a list of graphs.`);
}

/** Every field is looked at, whatever kind its attribute claims to be. */
function tensorsIn(graphs: readonly GraphProto[], attributes: readonly AttributeProto[]): TensorProto[] {
  const sparse = [
    ...graphs.flatMap(({ sparseInitializer }) => sparseInitializer),
    ...attributes.flatMap(({ sparseTensor, sparseTensors }) => [sparseTensor, ...sparseTensors]),
  ];
  return [
    ...graphs.flatMap(({ initializer }) => initializer),
    ...attributes.flatMap(({ t, tensors }) => [t, ...tensors]),
    ...sparse.flatMap((parts) => [parts?.values, parts?.indices]),
  ].filter((tensor) => tensor !== undefined);
}

async function inline(tensor: TensorProto, readExternal: ReadExternal | undefined): Promise<void> {
  const where = new Map(tensor.externalData.map(({ key, value }) => [key, value]));
  const [subject, location] = [`The tensor ${quote(tensor.name)}`, where.get('location')];
  if (!location) throw invalid(`${subject} has external data with no location.`);
  if (!readExternal) {
    const remedy = 'Import the model by "uri" with that file beside it, or save it as one file.';
    throw invalid(`${subject} keeps its data in the file ${quote(location)}. ${remedy}`);
  }
  const [offset, length] = ['offset', 'length'].map((key) => {
    const digits = where.get(key) ?? '';
    if (/^\d{0,15}$/.test(digits)) return Number(digits);
    throw invalid(`${subject} has external data whose ${key} is ${quote(digits)}, and not a count of bytes.`);
  });
  if (length) checkRawLength(tensor, length);
  const bytes = await readExternal(location, offset!, rawLengthOf(tensor)).catch((error: unknown) => {
    throw within(`${subject} keeps its data in ${quote(location)}`, error);
  });
  checkRawLength(tensor, bytes.length);
  Object.assign(tensor, { rawData: bytes, dataLocation: DataLocation.DEFAULT });
}

/** ONNX Runtime does the same on loading. Done here, nothing else meets a sparse weight. */
function densify({ values, indices, dims }: SparseTensorProto, grow: Grow): TensorProto {
  const name = values?.name ?? '';
  const subject = `The sparse tensor ${quote(name)}`;
  if (!values) throw invalid(`${subject} has no values.`);
  const given = tensorFromProto(values);
  if (!given || given.dtype === 'string' || Array.isArray(given.data)) {
    throw new EagerError('UNIMPLEMENTED', `${subject} holds ${DataType[values.dataType]}. Save it as a dense one.`);
  }
  const shape = shapeOf(name, dims);
  const count = given.data.length;
  const places = Array.from<unknown, number>((indices && tensorFromProto(indices)?.data) ?? [], Number);
  // An index is either a position among all the elements, or one coordinate for each axis.
  const limits = indices?.dims.length === 2 ? shape : [elementCount(shape)];
  const isInside = (place: number, index: number) =>
    Number.isInteger(place) && place >= 0 && place < limits[index % limits.length]!;
  if (places.length !== count * limits.length || !places.every(isInside)) {
    throw invalid(`${subject} has indices that do not place its ${count} values in the shape ${formatShape(shape)}.`);
  }

  const width = widthOf(given.dtype);
  grow(elementCount(shape) * width);
  const data = new storage[given.dtype](elementCount(shape));
  const [source, target] = [bytesOf(given.data), bytesOf(data)];
  for (let index = 0; index < count; index++) {
    const position = limits.reduce((outer, limit, axis) => outer * limit + places[index * limits.length + axis]!, 0);
    target.set(source.subarray(index * width, (index + 1) * width), position * width);
  }
  return tensorToProto({ dtype: given.dtype, shape, data }, name);
}
