import { dtypes, type Dtype } from '../../protocol/dtypes.js';
import { invalid, quote, within } from '../../protocol/errors.js';
import type { HandleOutput, Operand } from '../../protocol/schemas.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { EagerEmitter } from '../emitter.js';
import { publicShape } from '../functions/symbols.js';
import type { Handle, Summary } from '../handle.js';
import { isBare, tensorFromBare } from '../ops/operands.js';
import { Variable } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';

export function describeHandle(name: string | undefined, { dtype, shape, dimensions, device }: Summary): HandleOutput {
  return { name, dtype, shape: shape ?? publicShape(dimensions), device: device.name };
}

export function valueOf(context: Context, operand: Operand, dtype: Dtype | null | undefined): Handle | HostTensor {
  const given = context.operand(operand);
  const value = isBare(given) ? tensorFromBare(given, dtype ? [dtype] : dtypes) : given;
  if (dtype && value.dtype !== dtype) throw invalid(`"dtype" is ${dtype}, but the value is ${value.dtype}. Use Cast.`);
  return value;
}

export const tensorHandlers: Handlers<'put' | 'read' | 'describe' | 'release'> = {
  put({ name, value: operand, dtype, device: deviceName, replace }, context) {
    let handle: Handle;
    try {
      context.compute();
      const device = context.device(deviceName);
      const value = valueOf(context, operand, dtype);
      handle = new EagerEmitter(context, { device }).fresh(value);
    } catch (error) {
      throw within(`put ${quote(name)}`, error);
    }
    context.names.bind(context.task, name, handle.claim(), replace);
    return () => describeHandle(name, handle);
  },

  read: ({ name, encoding }, context) => context.read(context.tensor(name), encoding ?? 'data'),

  describe({ name }, context) {
    const resource = context.names.find(name);
    const handle = resource instanceof Variable ? resource.summary : context.tensor(name);
    if (context.trace) context.task.waits = true;
    return () => ({
      ...describeHandle(name, handle),
      backingDevice: handle.device.name,
      byteLength: handle.byteLength,
      state: handle.state,
      error: handle.failure?.toBody(),
    });
  },

  release({ names }, context) {
    for (const name of names) context.names.unbind(context.task, name);
    return () => ({});
  },
};
