import type { Result } from '../../protocol/commands.js';
import { dtypes, type Dtype } from '../../protocol/dtypes.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import type { HandleOutput, Operand } from '../../protocol/schemas.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { taskOf } from '../devices/device-names.js';
import { EagerEmitter } from '../emitter.js';
import { publicShape } from '../functions/symbols.js';
import { Handle, type Summary } from '../handle.js';
import { isBare, tensorFromBare } from '../ops/operands.js';
import { Composite } from '../placement/composite.js';
import { emptyResult } from '../task.js';
import { RemoteVariable } from '../variables/remote-variable.js';
import { Variable } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { queueRead } from './reads.js';

export function describeHandle(name: string | undefined, { dtype, shape, dimensions, place }: Summary): HandleOutput {
  return { name, dtype, shape: shape ?? publicShape(dimensions), device: place.name };
}

export function valueOf(context: Context, operand: Operand, dtype: Dtype | null | undefined): Handle | HostTensor {
  const given = context.operand(operand);
  const value = isBare(given) ? tensorFromBare(given, dtype ? [dtype] : dtypes) : given;
  if (dtype && value.dtype !== dtype) throw invalid(`"dtype" is ${dtype}, but the value is ${value.dtype}. Use Cast.`);
  return value;
}

export function keep(
  name: string,
  handle: Handle,
  replace: boolean | null | undefined,
  context: Context,
): () => HandleOutput {
  context.names.bind(context.task, name, handle.claim(), replace);
  return () => describeHandle(name, handle);
}

/** Where a tensor's bytes really are. */
function whereabouts(summary: Summary, { session }: Context): Pick<Result<'describe'>, 'backingDevice' | 'components'> {
  const backingOf = (each: Summary): string =>
    (each instanceof Handle && each.inHostMemory ? session.placement.cpuOf(taskOf(each.place)) : each.place).name;
  if (!(summary instanceof Composite)) return { backingDevice: backingOf(summary) };
  const components = summary.components.map((each) => ({
    device: each.place.name,
    backingDevice: backingOf(each),
    byteLength: each.byteLength,
  }));
  return { backingDevice: components.length === 1 ? components[0]!.backingDevice : summary.place.name, components };
}

export const tensorHandlers: Handlers<'put' | 'read' | 'describe' | 'release'> = {
  put: ({ name, value: operand, dtype, device, replace }, context) =>
    labelled(`put ${quote(name)}`, () => {
      context.compute();
      const emitter = new EagerEmitter(context, { target: context.target(device) });
      const value = valueOf(context, operand, dtype);
      return emitter.attempt(() => keep(name, emitter.fresh(value), replace, context));
    }),

  read: ({ name, encoding }, context) => queueRead(context, context.tensor(name), encoding ?? 'data'),

  describe({ name }, context) {
    const resource = context.names.find(name);
    if (resource instanceof RemoteVariable) return resource.describe(name, context);
    const handle = resource instanceof Variable ? resource.summary : context.tensor(name);
    if (context.trace) context.task.waits = true;
    return () => ({
      ...describeHandle(name, handle),
      ...whereabouts(handle, context),
      byteLength: handle.byteLength,
      state: handle.state,
      error: handle.failure?.toBody(),
    });
  },

  release({ names }, context) {
    releaseAll(names, context);
    return emptyResult;
  },
};

export function releaseAll(names: readonly string[], context: Context): void {
  for (const name of names) context.names.unbind(context.task, name);
}
