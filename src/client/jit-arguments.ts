/** Parts a call's arguments into the tensors, which a function takes, and the rest, which is built into it. */
import { invalid } from '../protocol/errors.js';
import { maximumNesting } from '../protocol/limits.js';
import type { Layout } from './layout.js';
import type { Operand, TensorData } from './operands.js';
import { Resource } from './resource.js';
import { Tensor } from './tensor.js';
import { isPlain } from './trees.js';
import { Variable } from './variable.js';

export interface Input {
  readonly operand: Operand;
  readonly declared: Layout | undefined;
}

export interface Arguments {
  readonly inputs: readonly Input[];
  /** The same for two calls when they differ only in their inputs. */
  readonly key: string;
  /** The arguments, with these in the place of the inputs. */
  withInputs(tensors: readonly Tensor[]): unknown[];
}

/** Stands where an input was. */
class Place {
  constructor(readonly position: number) {}
}

const identities = new WeakMap<object, number>();
let identityCount = 0;

export function parseArguments(given: readonly unknown[], declarations: readonly unknown[] = []): Arguments {
  const inputs: Input[] = [];
  const words: string[] = [];
  const visit = (node: unknown, declared: unknown, depth: number): unknown => {
    checkDepth(depth);
    if (isLayout(declared) || isInput(node)) {
      words.push('input');
      inputs.push({ operand: node as Operand, declared: isLayout(declared) ? declared : undefined });
      return new Place(inputs.length - 1);
    }
    if (!isPlain(node)) {
      words.push(wordFor(node));
      return node;
    }
    words.push(Array.isArray(node) ? `list ${node.length}` : JSON.stringify(Object.keys(node)));
    return mapChildren(node, (child, key) =>
      visit(child, (declared as Record<string, unknown> | undefined)?.[key], depth + 1),
    );
  };
  const template = visit(given, declarations, 0);
  return { inputs, key: words.join(), withInputs: (tensors) => fill(template, tensors) as unknown[] };
}

/** Parts what a function returned in the same way. All but its tensors is the same at every call. */
export function parseResult(returned: unknown): {
  outputs: Tensor[];
  withOutputs: (tensors: readonly Tensor[]) => unknown;
} {
  const outputs: Tensor[] = [];
  const visit = (node: unknown, depth: number): unknown => {
    checkDepth(depth);
    if (node instanceof Tensor && !(node instanceof Variable)) return new Place(outputs.push(node) - 1);
    return isPlain(node) ? mapChildren(node, (child) => visit(child, depth + 1)) : checkConstant(node, 'return');
  };
  const template = visit(returned, 0);
  return { outputs, withOutputs: (tensors) => fill(template, tensors) };
}

function fill(node: unknown, tensors: readonly Tensor[]): unknown {
  if (node instanceof Place) return tensors[node.position];
  return isPlain(node) ? mapChildren(node, (child) => fill(child, tensors)) : node;
}

function mapChildren(
  node: Record<string, unknown>,
  change: (child: unknown, key: string | number) => unknown,
): unknown {
  if (Array.isArray(node)) return node.map(change);
  return Object.fromEntries(Object.entries(node).map(([key, child]) => [key, change(child, key)]));
}

function checkDepth(depth: number): void {
  if (depth > maximumNesting) throw invalid(`jit: a value contains itself, or nests more than ${maximumNesting} deep.`);
}

function isInput(node: unknown): boolean {
  if (node instanceof Tensor) return !(node instanceof Variable);
  return ArrayBuffer.isView(node) || isTensorData(node);
}

export function isTensorData(node: unknown): node is TensorData {
  return isPlain(node) && typeof node.dtype === 'string' && 'data' in node;
}

function isLayout(node: unknown): node is Layout {
  return isPlain(node) && typeof node.dtype === 'string';
}

function wordFor(constant: unknown): string {
  checkConstant(constant, 'take');
  if (typeof constant === 'string') return JSON.stringify(constant);
  if (constant instanceof Resource || typeof constant === 'function') {
    if (!identities.has(constant)) identities.set(constant, identityCount++);
    return `object ${identities.get(constant)}`;
  }
  return `${typeof constant} ${Object.is(constant, -0) ? '-0' : String(constant)}`;
}

/** Any other object could hold tensors, or change between calls, unseen. */
function checkConstant(value: unknown, verb: string): unknown {
  if (typeof value !== 'symbol' && (typeof value !== 'object' || value === null || value instanceof Resource))
    return value;
  const kind = (value as object).constructor?.name ?? 'object with no prototype';
  throw invalid(`jit: a function cannot ${verb} a ${kind}. Use arrays and plain objects.`);
}
