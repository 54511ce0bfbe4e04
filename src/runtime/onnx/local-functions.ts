/** Replaces each call of a model's own functions with the function's nodes. */
import { toBinary } from '@bufbuild/protobuf';
import {
  AttributeProtoSchema,
  FunctionProtoSchema,
  type AttributeProto,
  type FunctionProto,
  type GraphProto,
  type ModelProto,
  type NodeProto,
} from 'onnx-buf';
import { exhausted, invalid, quote } from '../../protocol/errors.js';
import { maximumNesting } from '../../protocol/limits.js';
import { getOrInsert } from '../maps.js';
import { allNodes, allValueNames, namer, renameGraph, renameValues, subgraphsOf } from './graphs.js';
import { changed, mapSubgraphs } from './messages.js';
import { formAt, opsetsFor } from './opsets.js';
import { nodeProto, opsetsOf, type Opsets } from './protos.js';
import { upgradeNode } from './upgrade.js';
import type { Grow } from './weights.js';

/** A few functions that each call the next twice would otherwise fill any memory. */
const maximumInlinedNodes = 200_000;

/** Names tell which call a value came from, and deep calls keep the innermost part. */
const maximumPrefixLength = 120;

const keyOf = (domain: string, name: string, overload: string): string => JSON.stringify([domain, name, overload]);

/** The model's graph with no calls left, and the opsets that it then needs. */
export function inlineFunctions(model: ModelProto, grow: Grow): { graph: GraphProto; opsets: Opsets } {
  const [graph, declared] = [model.graph!, opsetsOf(model)];
  if (model.functions.length === 0) return { graph, opsets: declared };

  const opsets = new Map([...model.functions.flatMap((local) => [...opsetsOf(local)]), ...declared]);
  const disagrees = (local: FunctionProto): boolean => {
    const own = new Map([...opsets, ...opsetsOf(local)]);
    return allNodes(local.node).some((node) => formAt(node, own) !== formAt(node, opsets));
  };
  // A graph has one opset. Where that would change the meaning of a function's node, all move to their newest forms.
  const mustUpgrade = model.functions.some(disagrees);
  const node = new Inliner(model, opsets, mustUpgrade, grow).inlineAll(graph.node);
  return { graph: changed(graph, { node }), opsets: mustUpgrade ? opsetsFor(node) : opsets };
}

class Inliner {
  readonly #functions = new Map<string, { local: FunctionProto; nodeCount: number; byteCount: number }>();
  readonly #fresh: (wish: string) => string;
  #nodeCount = 0;

  constructor(
    model: ModelProto,
    private readonly opsets: Opsets,
    private readonly mustUpgrade: boolean,
    private readonly grow: Grow,
  ) {
    this.#fresh = namer(allValueNames(model.graph!));
    for (const local of model.functions) {
      const key = keyOf(local.domain, local.name, local.overload);
      if (this.#functions.has(key)) throw invalid(`The model defines the function ${quote(local.name)} twice.`);
      const byteCount = toBinary(FunctionProtoSchema, local).length;
      this.#functions.set(key, { local, nodeCount: allNodes(local.node).length + local.output.length, byteCount });
    }
  }

  inlineAll(nodes: readonly NodeProto[]): NodeProto[] {
    return this.#inline(this.#upgrade(nodes, this.opsets), [], 0);
  }

  #upgrade(nodes: readonly NodeProto[], opsets: Opsets): readonly NodeProto[] {
    return this.mustUpgrade ? nodes.flatMap((node) => upgradeNode(node, opsets, () => this.#fresh('upgraded'))) : nodes;
  }

  /** `depth` counts subgraphs as well as calls. */
  #inline(nodes: readonly NodeProto[], callers: readonly FunctionProto[], depth: number): NodeProto[] {
    if (depth > maximumNesting) throw invalid(`The model's functions are nested more than ${maximumNesting} deep.`);
    return nodes.flatMap((node) => {
      const found = this.#functions.get(keyOf(node.domain, node.opType, node.overload));
      const inlineBody = (body: GraphProto) => changed(body, { node: this.#inline(body.node, callers, depth + 1) });
      // A graph that is handed to a function belongs to the caller, and may call that same function.
      const call = mapSubgraphs(node, inlineBody);
      if (!found) return call;

      const { local, nodeCount, byteCount } = found;
      if (callers.includes(local)) throw invalid(`The model's function ${quote(local.name)} calls itself.`);
      this.#count(nodeCount, byteCount);
      const body = this.#upgrade(this.#bodyFor(call, local), new Map([...this.opsets, ...opsetsOf(local)]));
      return this.#inline(body, [...callers, local], depth + 1);
    });
  }

  #count(nodes: number, bytes: number): void {
    this.grow(bytes);
    this.#nodeCount += nodes;
    if (this.#nodeCount <= maximumInlinedNodes) return;
    throw exhausted(`The model's functions expand to more than ${maximumInlinedNodes} nodes.`);
  }

  #bodyFor(call: NodeProto, local: FunctionProto): NodeProto[] {
    for (const side of ['input', 'output'] as const) {
      if (call[side].length <= local[side].length) continue;
      const counts = `${local[side].length} ${side}s, but a node calls it with ${call[side].length}`;
      throw invalid(`The model's function ${quote(local.name)} has ${counts}.`);
    }
    const prefix = (call.name || local.name).slice(-maximumPrefixLength);
    const names = new Map(local.input.map((name, position) => [name, call.input[position] ?? '']));
    const copies: NodeProto[] = [];
    for (const [position, actual] of call.output.entries()) {
      const formal = local.output[position]!;
      if (actual && names.has(formal)) copies.push(nodeProto('Identity', [names.get(formal)!], [actual]));
      else if (actual) names.set(formal, actual);
    }
    const rename = (name: string): string => getOrInsert(names, name, () => this.#fresh(`${prefix}/${name}`));

    const defaults = local.attributeProto.map((attribute) =>
      attribute.g ? changed(attribute, { g: renameGraph(attribute.g, rename) }) : attribute,
    );
    const given = new Map([...defaults, ...call.attribute].map((attribute) => [attribute.name, attribute]));
    const nodes = local.node.map((node) => {
      const name = `${prefix}/${node.name || node.opType}`;
      return this.#resolve(changed(renameValues(node, rename), { name }), given);
    });
    return [...nodes, ...copies];
  }

  /** An attribute that refers to one that the call leaves out is left out too. */
  #resolve(node: NodeProto, given: ReadonlyMap<string, AttributeProto>): NodeProto {
    const resolveBody = (body: GraphProto) =>
      changed(body, { node: body.node.map((inner) => this.#resolve(inner, given)) });
    const attribute = mapSubgraphs(node, resolveBody).attribute.flatMap((own) => {
      if (!own.refAttrName) return own;
      const value = given.get(own.refAttrName);
      if (!value) return [];
      const inner = subgraphsOf(changed(node, { attribute: [value] })).flatMap((graph) => allNodes(graph.node));
      this.#count(inner.length, toBinary(AttributeProtoSchema, value).length);
      return changed(value, { name: own.name });
    });
    return changed(node, { attribute });
  }
}
