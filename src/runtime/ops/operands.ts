/** Matches operands to an operator's inputs: arity, dtypes, and a dtype for each bare value. */
import { dtypes, type Dtype } from '../../protocol/dtypes.js';
import { invalid, within } from '../../protocol/errors.js';
import type { HostTensor, Shape } from '../../protocol/tensor.js';
import { flatten, isNonFinite, tensorFromValues, type NonFinite } from '../../protocol/values.js';
import { formatParameters, parameterAt, requiredCount, type Parameter, type Signature } from './signatures.js';
import { wantsVector } from './traits.js';

/** A value with no dtype of its own. */
export type Bare = number | bigint | boolean | NonFinite | readonly unknown[];

export interface Typed {
  readonly dtype: Dtype;
}

export function isBare(operand: unknown): operand is Bare {
  return typeof operand !== 'object' || Array.isArray(operand);
}

/** Gives a bare value the one dtype in `allowed`, or else the default among them. */
export function tensorFromBare(bare: Bare, allowed: readonly Dtype[]): HostTensor {
  const flat = flatten(bare);
  const first = flat.values[0];
  if (typeof first === 'boolean') return tensorFromValues('bool', flat);
  if (allowed.length === 1) return tensorFromValues(allowed[0]!, flat);
  if (allowed.includes('string') && flat.values.some(isText)) return tensorFromValues('string', flat);
  if (!allowed.includes('float32'))
    return tensorFromValues(allowed.includes('int64') ? 'int64' : allowed.at(-1)!, flat);

  const rounded = flat.values.find(isRoundedInteger) as number | bigint | undefined;
  if (rounded !== undefined) {
    throw invalid(
      `A bare number is float32, which would round ${rounded}. Give its dtype, as in {"dtype":"int64","data":${rounded}}.`,
    );
  }
  return tensorFromValues('float32', flat);
}

export function int64Tensor(values: readonly (number | bigint)[], shape: Shape = [values.length]): HostTensor {
  return { dtype: 'int64', shape, data: BigInt64Array.from(values, BigInt) };
}

function isText(value: unknown): boolean {
  return typeof value === 'string' && !isNonFinite(value);
}

/** Past 2^64 no integer dtype could be meant, so 1e30 is a float like any other. */
function isRoundedInteger(value: unknown): boolean {
  if (typeof value === 'bigint') return value < 2n ** 64n && BigInt(Math.fround(Number(value))) !== value;
  return Number.isInteger(value) && Math.abs(value as number) < 2 ** 64 && Math.fround(value as number) !== value;
}

/** Returns the operands with each bare one made a tensor, and without the skipped ones at the end. */
export function matchOperands<Tensor extends Typed>(
  signature: Signature,
  given: readonly (Tensor | Bare | null)[],
): (Tensor | HostTensor | null)[] {
  const count = given.findLastIndex((operand) => operand !== null) + 1;
  checkArity(signature, given, count);

  const operands: (Tensor | HostTensor | null)[] = [];
  const matches = new Map<string, { dtype: Dtype; position: number }>();
  const match = (position: number, operand: Tensor | HostTensor): void => {
    const { type } = parameterAt(signature.inputs, position)!;
    const { dtype } = operand;
    operands[position] = operand;
    const allowed = signature.types[type]!;
    const earlier = matches.get(type);
    if (!allowed.includes(dtype)) {
      throw invalid(`${label(signature, position)} is ${dtype}, but must be ${formatChoice(allowed)}.`);
    }
    if (!earlier) matches.set(type, { dtype, position });
    else if (earlier.dtype !== dtype) {
      const first = `${label(signature, earlier.position)} is ${earlier.dtype}`;
      throw invalid(`${first} and ${label(signature, position)} is ${dtype}, but they must match. Use Cast on one.`);
    }
  };

  // Typed operands go first, so that a bare one can follow them wherever it stands.
  for (let position = 0; position < count; position++) {
    const operand = given[position] ?? null;
    if (operand === null || isBare(operand)) operands[position] = null;
    else match(position, operand);
  }
  for (let position = 0; position < count; position++) {
    const operand = given[position] ?? null;
    if (operand === null || !isBare(operand)) continue;
    const parameter = parameterAt(signature.inputs, position)!;
    const dtype = matches.get(parameter.type)?.dtype ?? exponentDtype(signature, parameter, operands[0]);
    const bare = !Array.isArray(operand) && wantsVector(signature.name, parameter.name) ? [operand] : operand;
    let tensor;
    try {
      tensor = tensorFromBare(bare, dtype ? [dtype] : signature.types[parameter.type]!);
    } catch (error) {
      throw within(label(signature, position), error);
    }
    match(position, tensor);
  }
  return operands;
}

/** Pow's exponent may have any dtype, but a float32 one would cost a float64 base half of its digits. */
function exponentDtype(signature: Signature, parameter: Parameter, base: Typed | null | undefined): Dtype | undefined {
  return signature.name === 'Pow' && parameter.name === 'Y' && base?.dtype === 'float64' ? 'float64' : undefined;
}

function checkArity({ inputs }: Signature, given: readonly unknown[], count: number): void {
  const least = requiredCount(inputs);
  const most = inputs.at(-1)?.variadic ? Infinity : inputs.length;
  if (given.length < least || count > most) {
    const expected = least === most ? least : most === Infinity ? `${least} or more` : `${least} to ${most}`;
    throw invalid(
      `It takes ${expected} input${most === 1 ? '' : 's'} ${formatParameters(inputs)}, not ${given.length}.`,
    );
  }
  for (let position = 0; position < Math.max(count, least); position++) {
    const { name, optional } = parameterAt(inputs, position)!;
    if (given[position] === null && !optional) throw invalid(`The input ${name} is required, so it can't be null.`);
  }
}

/** What messages call the input at a position. */
export function label({ inputs }: Signature, position: number): string {
  const { name, variadic } = parameterAt(inputs, position)!;
  return name === 'input' ? name : `input ${variadic ? position : name}`;
}

export function formatChoice(choices: readonly Dtype[]): string {
  const sorted = dtypes.filter((dtype) => choices.includes(dtype));
  return sorted.length === 1 ? sorted[0]! : `one of ${sorted.join(', ')}`;
}
