/** What ONNX's schema registry says of each version of each operator. */
import type { Dtype } from '../../protocol/dtypes.js';
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import { didYouMean } from '../../protocol/suggest.js';
import generated from './generated/signatures.json' with { type: 'json' };
import type { Attributes } from './graph.js';

/** The default opset of `/v1`, which never changes. */
export const defaultOpset = 26;

export type AttributeKind =
  'int' | 'ints' | 'float' | 'floats' | 'string' | 'strings' | 'tensor' | 'graph' | 'sparse_tensor' | 'type_proto';

interface AttributeSignature {
  readonly kind: AttributeKind;
  readonly required?: true;
  readonly default?: unknown;
}

export interface Parameter {
  readonly name: string;
  /** A type variable: parameters that share one have the same dtype. */
  readonly type: string;
  readonly optional?: true;
  readonly variadic?: true;
}

export interface Signature {
  readonly name: string;
  readonly domain: '' | 'ai.onnx.ml' | 'eagerd';
  /** The first opset in which the operator has this form. */
  readonly since: number;
  readonly deprecated?: true;
  readonly inputs: readonly Parameter[];
  readonly outputs: readonly Parameter[];
  readonly attributes: Readonly<Record<string, AttributeSignature>>;
  /** The dtypes that each type variable allows. One that stands only for sequences or maps allows none. */
  readonly types: Readonly<Record<string, readonly Dtype[]>>;
}

/** Each operator's versions, oldest first. */
export const operators = new Map<string, Signature[]>();
for (const signature of generated as unknown as Signature[]) {
  operators.set(signature.name, [...(operators.get(signature.name) ?? []), signature]);
}

export const identity = operators.get('Identity')!.at(-1)!;

/** eagerd's own operator. It runs as Identity, and no tape records it. */
export const stopGradient: Signature = { ...identity, name: 'StopGradient', domain: 'eagerd', since: 1 };
operators.set(stopGradient.name, [stopGradient]);

/** Its other one. A parallel device computes it, and a trace keeps it as an Identity with a note. */
export const allReduce: Signature = {
  ...stopGradient,
  name: 'AllReduce',
  attributes: { reduction: { kind: 'string', default: 'sum' } },
  types: { V: identity.types.V!.filter((dtype) => dtype !== 'bool' && dtype !== 'string') },
};
operators.set(allReduce.name, [allReduce]);

/** The signature whose kernel runs an operator. */
export function kernelSignature(signature: Signature): Signature {
  return signature.domain === 'eagerd' ? identity : signature;
}

export function versionsOf(op: string): readonly Signature[] {
  const versions = operators.get(op);
  if (versions) return versions;
  const message = `Unknown operator ${quote(op)}.${didYouMean(op, operators.keys())}`;
  throw new EagerError('NOT_FOUND', message, { reason: 'OPERATOR_UNKNOWN' });
}

/** The last version that is not deprecated. */
export function newestOf(versions: readonly Signature[]): Signature {
  return versions.findLast(({ deprecated }) => !deprecated)!;
}

const defaultVersions = new Map<string, Signature>();

export function signatureOf(op: string, opset = defaultOpset): Signature {
  if (opset !== defaultOpset) return versionAt(op, opset);
  let signature = defaultVersions.get(op);
  if (!signature) defaultVersions.set(op, (signature = versionAt(op, opset)));
  return signature;
}

function versionAt(op: string, opset: number): Signature {
  const versions = versionsOf(op);
  if (opset > defaultOpset) throw invalid(`${op}: the highest opset is ${defaultOpset}, not ${opset}.`);
  // `ai.onnx.ml` counts its opsets apart, so the default says nothing about which of its versions is meant.
  const signature = versions.findLast(({ since, domain, deprecated }) => since <= opset && !(domain && deprecated));
  if (!signature) throw invalid(`${op} does not exist at opset ${opset}. It came with opset ${versions[0]!.since}.`);
  if (signature.deprecated) {
    throw invalid(`${op} is deprecated at opset ${opset}. Ask for it with "opset": ${newestOf(versions).since}.`);
  }
  return signature;
}

/** The parameter at a position, where a variadic one takes every position from its own on. */
export function parameterAt(parameters: readonly Parameter[], position: number): Parameter | undefined {
  const last = parameters.at(-1);
  return parameters[position] ?? (last?.variadic ? last : undefined);
}

export function requiredCount(parameters: readonly Parameter[]): number {
  return parameters.findLastIndex(({ optional }) => !optional) + 1;
}

export function formatParameters(parameters: readonly Parameter[]): string {
  const names = parameters.map(({ name, optional, variadic }) => `${name}${optional ? '?' : variadic ? '…' : ''}`);
  return `(${names.join(', ')})`;
}

export function withDefaults(signature: Signature, attributes: Attributes): Attributes {
  const entries = Object.keys(signature.attributes).map((name) => [name, attributeOf(signature, attributes, name)]);
  return Object.fromEntries(entries.filter(([, value]) => value != null)) as Attributes;
}

/** An attribute's value, or else its default. */
export function attributeOf(signature: Signature, attributes: Attributes, name: string): unknown {
  return attributes[name] ?? signature.attributes[name]?.default;
}
