/** Checks one use of an operator against its signature, once for all uses with the same dtypes, attributes and outputs. */
import { dtypes, type Dtype } from '../../protocol/dtypes.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { getOrInsert } from '../maps.js';
import { readAttributes } from './attributes.js';
import type { Attributes, Graph } from './graph.js';
import { isBare, matchOperands, type Bare, type Typed } from './operands.js';
import { wantedOutputs, withPartCount, type AskedOutputs } from './outputs.js';
import type { Known } from './shapes.js';
import type { Signature } from './signatures.js';
import type { GivenAttributes } from './term.js';

/** An op that has passed validation. */
export interface Resolution {
  readonly signature: Signature;
  readonly operandDtypes: readonly (Dtype | undefined)[];
  readonly attributes: Attributes;
  readonly wanted: readonly boolean[];
  /** Its graph, once it has run off any tape and on one. A tape may need more outputs. */
  readonly graphs: [plain: Graph | undefined, taped: Graph | undefined];
}

type Tensor = Typed & Pick<Known, 'shape'>;

const dtypeCodes = new Map(dtypes.map((dtype, index) => [dtype, index + 1]));
/** A key has a hexadecimal digit for each operand, and a bit for each output. */
const most = { operands: 8, outputs: 8, keyLength: 512, resolutions: 8192 };

const known = new Map<Signature, Map<number | string, Resolution>>();
let knownCount = 0;

/** The operands, with each bare one made a tensor. Those that are all tensors are left for `resolve` to check. */
export function typedOperands<Given extends Tensor>(
  signature: Signature,
  given: readonly (Given | Bare | null)[],
): readonly (Given | HostTensor | null)[] {
  const needsMatching = given.length === 0 || given.at(-1) === null || given.some(isBare);
  return needsMatching ? matchOperands(signature, given) : (given as (Given | null)[]);
}

export function resolve(
  signature: Signature,
  operands: readonly (Tensor | null)[],
  givenAttributes: GivenAttributes,
  outputs: AskedOutputs,
  payload: Uint8Array | undefined,
): Resolution {
  const key = keyOf(signature, operands, givenAttributes, outputs);
  const found = key === undefined ? undefined : known.get(signature)?.get(key);
  if (found) return found;

  matchOperands(signature, operands);
  const read = readAttributes(signature, givenAttributes, payload);
  const wanted = wantedOutputs(signature, outputs, operands, read);
  const attributes = withPartCount(signature, read, operands, wanted.length);
  const resolution = newResolution(signature, operands, attributes, wanted);
  if (key === undefined || wanted.length > most.outputs) return resolution;
  if (++knownCount % most.resolutions === 0) known.clear();
  getOrInsert(known, signature, () => new Map()).set(key, resolution);
  return resolution;
}

/** A plugin may run an op on operands of other dtypes. That use must share neither graphs nor derivations with the rest. */
export function fittedTo(resolution: Resolution, operands: readonly (Typed | null)[]): Resolution {
  const { signature, operandDtypes, attributes, wanted } = resolution;
  let fits = operands.length === operandDtypes.length;
  for (let position = 0; fits && position < operands.length; position++) {
    fits = operands[position]?.dtype === operandDtypes[position];
  }
  return fits ? resolution : newResolution(signature, operands, { ...attributes }, wanted);
}

function newResolution(
  signature: Signature,
  operands: readonly (Typed | null)[],
  attributes: Attributes,
  wanted: readonly boolean[],
): Resolution {
  const operandDtypes = operands.map((operand) => operand?.dtype);
  return { signature, operandDtypes, attributes, wanted, graphs: [undefined, undefined] };
}

/** There is none for a use that is large, or that has a tensor in an attribute. */
function keyOf(
  signature: Signature,
  operands: readonly (Tensor | null)[],
  attributes: GivenAttributes,
  outputs: AskedOutputs,
): number | string | undefined {
  const count = typeof outputs === 'number' ? outputs : (outputs?.length ?? 0);
  if (operands.length > most.operands || count > most.outputs) return undefined;
  let code = 1;
  for (let position = 0; position < count; position++) {
    code = 2 * code + Number(typeof outputs === 'number' || outputs![position] !== null);
  }
  for (const operand of operands) code = 16 * code + (operand ? dtypeCodes.get(operand.dtype)! : 0);
  code = 16 * code + operands.length;

  // The length of Split's second input says how many parts there are.
  let text = signature.name === 'Split' ? ` ${operands[1]?.shape?.join()}` : '';
  for (const name in attributes) {
    const value = attributes[name];
    const isPlain = Array.isArray(value) ? value.length <= most.keyLength && value.every(isScalar) : isScalar(value);
    if (!isPlain || !Object.hasOwn(signature.attributes, name)) return undefined;
    if (signature.attributes[name]!.kind === 'tensor') return undefined;
    text += ` ${name}=${Array.isArray(value) ? `[${value.map(spell).join()}]` : spell(value)}`;
  }
  if (text === '') return code;
  return text.length > most.keyLength ? undefined : code + text;
}

function isScalar(value: unknown): boolean {
  return typeof value !== 'object';
}

/** Unlike JSON, it tells every two scalars apart: 1e999 is refused where "Infinity" is not. */
function spell(scalar: unknown): string {
  if (typeof scalar === 'string') return JSON.stringify(scalar);
  if (typeof scalar === 'bigint') return `${scalar}n`;
  return Object.is(scalar, -0) ? '-0' : String(scalar);
}
