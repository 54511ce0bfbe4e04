/** Decides which nodes of a function are kept off the GPU, and whether any is left to run there. */
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema, type GraphProto, type ModelProto, type NodeProto, type TensorProto } from 'onnx-buf';
import { dtypeOfOnnxNumber, onnxTypeNumbers } from '../../protocol/dtypes.js';
import { elementsOf } from '../../protocol/values.js';
import { allNodes, namer, subgraphsOf, valuesRead } from '../onnx/graphs.js';
import { changed, mapSubgraphs } from '../onnx/messages.js';
import {
  attributesFromProto,
  encodeProto,
  opsetsOf,
  portFromProto,
  tensorFromProto,
  tensorInfo,
  untyped,
} from '../onnx/protos.js';
import type { Value } from '../ops/graph.js';
import { reshaping } from '../ops/traits.js';
import { faultOf } from './gpu-faults.js';
import { loads } from './gpu-ops.js';
import type { Gpu } from './gpu.js';
import { CompiledModel } from './onnxruntime.js';
import type { Inferred } from './wire.js';

export interface Plan {
  readonly bytes: Uint8Array;
  readonly outputs: readonly Value[];
  readonly cpuNodes: string[];
  readonly usesGpu: boolean;
}

type Types = ReadonlyMap<string, Inferred>;

/** These compute nothing, so a function is not said to run on the GPU for their sake, unless it has no others. */
const plumbing = new Set([...reshaping, 'Constant', 'Identity', 'Shape', 'Size']);
/** Inference may need the values of a constant this small. */
const mostSizingElements = 64;

export async function plan(gpu: Gpu, bytes: Uint8Array): Promise<Plan> {
  const model = fromBinary(ModelProtoSchema, bytes);
  const graph = model.graph!;
  const types = await typesIn(model);
  const opset = opsetsOf(model).get('')!;
  const constants = constantsIn(graph);
  const hasHalves = [...types.values()].some(({ elementType }) => elementType === onnxTypeNumbers.float16);
  const dtypesOf = (names: readonly string[]) =>
    names.map((name) => (name ? dtypeOfOnnxNumber(types.get(name)?.elementType) : null));
  const isFaulty = (node: NodeProto): boolean => {
    // Many GPU kernels fail on an empty tensor.
    if (node.opType !== 'Concat' && types.get(node.input[0]!)?.sizes.includes(0)) return true;
    const [inputs, outputs] = [dtypesOf(node.input), dtypesOf(node.output)];
    const constantAt = (position: number) => {
      const proto = constants.get(node.input[position]!);
      const tensor = proto && isSmall(proto) ? tensorFromProto(proto) : undefined;
      return tensor && elementsOf(tensor).map(Number);
    };
    const rankAt = (position: number) => types.get(node.input[position]!)?.sizes.length || undefined;
    const usage = {
      op: node.opType,
      opset,
      attributes: attributesFromProto(node),
      inputs,
      outputs,
      hasHalves,
      rankAt,
      constantAt,
    };
    return faultOf(gpu.settings.provider, usage) !== undefined;
  };

  // With its products on the CPU, the rest of a float16 function would only add copies, and round at each of them.
  const touchesHalves = ({ input, output }: NodeProto): boolean => dtypesOf([...input, ...output]).includes('float16');
  const keepsHalvesOff = graph.node.some((node) => touchesHalves(node) && isFaulty(node));
  const staysOff = (node: NodeProto): boolean => isFaulty(node) || (keepsHalvesOff && touchesHalves(node));

  // The provider is told by name, one to a line, and a model's own names may be missing or repeated.
  const cpuNodes: string[] = [];
  const fresh = namer(allNodes(graph.node).map(({ name }) => name));
  const marked = ({ node: nodes, ...rest }: GraphProto): GraphProto => ({
    ...rest,
    node: nodes.map((node) => {
      if (!staysOff(node)) return mapSubgraphs(node, marked);
      cpuNodes.push(fresh(`${node.name.replace(/[\r\n\0].*/s, '')} on the CPU`));
      return changed(mapSubgraphs(node, marked), { name: cpuNodes.at(-1)! });
    }),
  });
  const renamed = changed(model, { graph: marked(graph) });

  const computing = computingNodes(graph);
  const candidates = computing.filter((node) => !staysOff(node));
  return {
    bytes: cpuNodes.length > 0 ? encodeProto(renamed) : bytes,
    outputs: graph.output.map((output) => portFromProto(output)!),
    cpuNodes,
    usesGpu: computing.length === 0 || (await anyLoads(gpu, model, candidates, types)),
  };
}

/** The nodes that work on the inputs' values, and not just on their shapes. If there are none, all that compute. */
function computingNodes({ input, node: nodes }: GraphProto): NodeProto[] {
  const fromInputs = new Set(input.map(({ name }) => name));
  const readsInputs = (node: NodeProto): boolean => valuesRead(node).some((name) => fromInputs.has(name));
  for (const node of nodes) {
    if (node.opType === 'Shape' || node.opType === 'Size' || !readsInputs(node)) continue;
    for (const name of node.output) fromInputs.add(name);
  }
  const computing = nodes.filter(({ opType }) => !plumbing.has(opType));
  return computing.some(readsInputs) ? computing.filter(readsInputs) : computing;
}

function isSmall({ dims }: TensorProto): boolean {
  return dims.reduce((count, size) => count * size, 1n) <= mostSizingElements;
}

function constantsIn({ initializer, node }: GraphProto): Map<string, TensorProto | undefined> {
  const nodes = node.filter(({ opType }) => opType === 'Constant');
  return new Map([
    ...initializer.map((tensor) => [tensor.name, tensor] as const),
    ...nodes.map(({ output, attribute }) => [output[0]!, attribute[0]?.t] as const),
  ]);
}

/** Infers the types of a model's values, without loading its weights. Those inside subgraphs stay unknown. */
async function typesIn(model: ModelProto): Promise<Types> {
  const graph = model.graph!;
  const weights = graph.initializer.filter((tensor) => !isSmall(tensor));
  const input = [
    ...graph.input,
    ...weights.map(({ name, dataType, dims }) => tensorInfo(name, dataType, dims.map(Number))),
  ];
  const made = graph.node.flatMap(({ output }) => output).filter(Boolean);
  const names = [...input.map(({ name }) => name), ...made];
  const output = [...input, ...made.map(untyped)];
  const skeleton = changed(graph, { input, initializer: graph.initializer.filter(isSmall), output });
  const loaded = await CompiledModel.load(encodeProto(changed(model, { graph: skeleton })), 1);
  const { inferred } = loaded;
  loaded.dispose();
  return new Map([
    ...graph.initializer.map(
      ({ name, dataType, dims }) => [name, { elementType: dataType, sizes: dims.map(Number) }] as const,
    ),
    ...names.map((name, position) => [name, inferred[position]!] as const),
  ]);
}

/** ONNX Runtime does not say where it has put a model's nodes, but it can refuse to put a lone one on the CPU. */
async function anyLoads(gpu: Gpu, model: ModelProto, nodes: readonly NodeProto[], types: Types): Promise<boolean> {
  const tried = new Set<string>();
  const typeOf = (name: string): number => types.get(name)?.elementType ?? 0;
  const infos = (names: readonly string[]) =>
    [...new Set(names)].filter(Boolean).map((name) => tensorInfo(name, typeOf(name), undefined));
  for (const node of nodes) {
    // The types in a body are not known, so one that gives what GPUs compute in is taken to run there.
    if (subgraphsOf(node).length > 0) {
      if (node.output.some((name) => /^float(16|32)$/.test(dtypeOfOnnxNumber(typeOf(name)) ?? ''))) return true;
      continue;
    }
    const kind = [node.opType, ...[...node.input, ...node.output].map(typeOf)].join();
    if (tried.has(kind)) continue;
    tried.add(kind);
    const alone = { node: [node], input: infos(node.input), output: infos(node.output) };
    const graph = changed(model.graph!, { ...alone, initializer: [], valueInfo: [] });
    if (await loads(gpu.load(encodeProto(changed(model, { graph })), []))) return true;
  }
  return false;
}
