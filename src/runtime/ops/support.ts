/** What this server can run, for error messages and for `GET /v1/ops`. */
import { EagerError } from '../../protocol/errors.js';
import type { TypeBindings } from './graph.js';
import { canLower } from './lowering/lower.js';
import { formatChoice } from './operands.js';
import { versionsOf, type Signature } from './signatures.js';
import { isControlFlow } from './traits.js';

export function allBindings({ types }: Signature): TypeBindings[] {
  return Object.entries(types).reduce<TypeBindings[]>(
    (partial, [variable, dtypes]) =>
      partial.flatMap((bound) => dtypes.map((dtype) => ({ ...bound, [variable]: dtype }))),
    [{}],
  );
}

/** For each type variable, the dtypes that work with at least one choice of the others. */
export function workingDtypes(signature: Signature): Signature['types'] {
  if (isControlFlow(signature)) return signature.types;
  const working = whyUnsupported(signature) ? [] : allBindings(signature).filter((types) => canLower(signature, types));
  return Object.fromEntries(
    Object.entries(signature.types).map(([variable, dtypes]) => [
      variable,
      dtypes.filter((dtype) => working.some((types) => types[variable] === dtype)),
    ]),
  );
}

/** Why no choice of dtypes can make this operator run, when that follows from its signature. */
export function whyUnsupported({ types, attributes }: Signature): string | undefined {
  if (Object.values(attributes).some(({ kind }) => kind === 'graph')) return 'It takes a graph as an attribute.';
  if (Object.values(types).some((dtypes) => dtypes.length === 0)) {
    return 'It takes or gives sequences, maps or optional values, and a session holds only tensors.';
  }
  return undefined;
}

const supported = new WeakSet<Signature>();

export function checkSupported(signature: Signature): void {
  if (supported.has(signature)) return;
  const why = whyUnsupported(signature);
  if (why) throw new EagerError('UNIMPLEMENTED', `This operator is not supported. ${why}`);
  supported.add(signature);
}

export function missingKernel(signature: Signature, types: TypeBindings): EagerError {
  const working = workingDtypes(signature);
  const choices = Object.keys(types).filter((variable) => signature.types[variable]!.length > 1);
  const describe = (variable: string, dtypes: string): string => {
    const parameter = [...signature.inputs, ...signature.outputs].find(({ type }) => type === variable)!;
    return choices.length === 1 ? dtypes : `${parameter.name} as ${dtypes}`;
  };

  let message = 'ONNX Runtime has no kernel for it.';
  if (Object.values(working).every((dtypes) => dtypes.length > 0)) {
    const asked = choices.map((variable) => describe(variable, types[variable]!));
    const offered = choices.map((variable) => describe(variable, formatChoice(working[variable]!)));
    message = `There is no kernel for ${asked.join(' with ')}. It works with ${offered.join('; ')}.`;
  } else {
    const other = versionsOf(signature.name).findLast((version) => !version.deprecated && canLower(version, types));
    if (other) message = `ONNX Runtime has no kernel for it at this opset. It has one at opset ${other.since}.`;
  }
  return new EagerError('UNIMPLEMENTED', message, { reason: 'KERNEL_MISSING' });
}
