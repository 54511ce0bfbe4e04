/** Reads a caller's model into the one plain form that the rest of the runtime knows. */
import {
  AttributeProto_AttributeType as AttributeType,
  type GraphProto,
  type ModelProto,
  type NodeProto,
} from 'onnx-buf';
import { EagerError, invalid, quote, within } from '../../protocol/errors.js';
import { localeFor } from '../ops/lowering/others.js';
import { checkBoundary, withoutWeightInputs, withoutZipMaps } from './boundary.js';
import { decodeModel, hasRuntimeFormatMark } from './decode.js';
import { allNodes, namer } from './graphs.js';
import { inlineFunctions } from './local-functions.js';
import { changed, mapSubgraphs } from './messages.js';
import { checkOpsets } from './opsets.js';
import { inOrder } from './order.js';
import { attributesFromProto, attributesToProto, modelOf, portFromProto } from './protos.js';
import { completeWeights, growthFrom, type ReadExternal } from './weights.js';

/** Before this version of the format, every weight had to be an input too. */
const firstWithConstants = 4n;
const highestIrVersion = 13n;

/** These stand for a model that was compiled for some accelerator, and name the file that holds it. */
const precompiled = new Set(['EPContext', 'Snpe']);

/**
 * The result has no local functions, sparse or external tensors, or weights among its inputs. Its nodes are in order
 * and have unique names, and ONNX Runtime reads no file to load it. `unchanged` says that `bytes` as they came are a
 * valid, self-contained model with the same inputs and outputs. They may be stored or sent on, but an engine is given only
 * `proto`, because two parsers need not agree on malformed bytes.
 */
export async function readModel(
  bytes: Uint8Array,
  readExternal?: ReadExternal,
): Promise<{ proto: ModelProto; unchanged: boolean }> {
  const model = decodeModel(bytes);
  if (model.irVersion < 1n) throw invalid('This is not a valid ONNX model: it has no IR version.');
  if (model.irVersion > highestIrVersion) {
    const message = `The model has IR version ${model.irVersion}, and the highest that runs is ${highestIrVersion}.`;
    throw new EagerError('UNIMPLEMENTED', message);
  }
  shortenDomains(model);
  const grow = growthFrom(bytes.length);
  const hadExternalData = await completeWeights(model, grow, readExternal);
  const { graph: flat, opsets } = inlineFunctions(model, grow);

  const isOld = model.irVersion < firstWithConstants;
  const ordered = inOrder(withoutWeightInputs(settle(flat, nodeNamer(flat), isOld)));
  const graph = withoutZipMaps(ordered);
  checkBoundary(graph);
  const used = checkOpsets(graph.node, opsets);
  const wasTidy =
    model.graph.name !== '' &&
    inSameOrder(flat, ordered) &&
    graph.output.every((info) => portFromProto(info)?.shape) &&
    [...used.keys()].every((domain) => opsets.has(domain));
  const proto = modelOf(graph, used, isOld ? firstWithConstants : model.irVersion);
  const { docString, metadataProps } = model;
  return {
    proto: changed(proto, { docString, metadataProps }),
    unchanged: !hadExternalData && graph === ordered && wasTidy && !hasRuntimeFormatMark(bytes),
  };
}

function inSameOrder(first: GraphProto, second: GraphProto): boolean {
  const [before, after] = [allNodes(first.node), allNodes(second.node)];
  return before.every(({ output }, position) => output === after[position]!.output);
}

/** The default domain has two names. */
function shortenDomains({ graph, functions, opsetImport }: ModelProto): void {
  const nodes = allNodes([graph!, ...functions].flatMap(({ node }) => node));
  for (const item of [...nodes, ...functions, ...opsetImport, ...functions.flatMap((local) => local.opsetImport)]) {
    item.domain = item.domain === 'ai.onnx' ? '' : item.domain;
  }
}

/** The first node with a name keeps it. */
function nodeNamer({ node: nodes }: GraphProto): (node: NodeProto) => string {
  const unclaimed = new Set(allNodes(nodes).map(({ name }) => name));
  const fresh = namer(unclaimed);
  return ({ name, opType }) => (name && unclaimed.delete(name) ? name : fresh(name || opType));
}

/** Gives each node a name of its own, and keeps it from reading files. */
function settle(graph: GraphProto, nameOf: (node: NodeProto) => string, isOld: boolean): GraphProto {
  const settleBody = (body: GraphProto) => settle(isOld ? withoutWeightInputs(body) : body, nameOf, isOld);
  const node = graph.node.map((given) => {
    const named = changed(given, { name: nameOf(given) });
    try {
      checkNode(named);
      if (named.opType === 'StringNormalizer') named.attribute = withLocale(named);
    } catch (error) {
      throw within(`The node ${quote(named.name)}`, error);
    }
    return mapSubgraphs(named, settleBody);
  });
  return changed(graph, { node, name: graph.name || 'graph' });
}

function checkNode({ opType, attribute }: NodeProto): void {
  if (!opType) throw invalid('it has no operator.');
  if (precompiled.has(opType)) {
    throw new EagerError('UNIMPLEMENTED', `${opType} loads compiled code. Import the model that it was compiled from.`);
  }
  const isKnown = (type: AttributeType) => type in AttributeType && type !== AttributeType.UNDEFINED;
  const untyped = attribute.find(({ type, refAttrName }) => refAttrName || !isKnown(type));
  if (untyped) throw invalid(`its attribute ${quote(untyped.name)} has no value of a known kind.`);
}

function withLocale(node: NodeProto): NodeProto['attribute'] {
  const locale = localeFor(attributesFromProto(node).locale);
  return [...node.attribute.filter(({ name }) => name !== 'locale'), ...attributesToProto(node.opType, { locale })];
}
