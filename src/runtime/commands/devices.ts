import type { Command } from '../../protocol/commands.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import { findRepeat } from '../../protocol/repeats.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Computation } from '../devices/device.js';
import { EagerEmitter } from '../emitter.js';
import { findFunction } from '../functions/registry.js';
import { Handle } from '../handle.js';
import { readAttributes } from '../ops/attributes.js';
import { isBare, matchOperands } from '../ops/operands.js';
import { resolveOperation } from '../ops/operation.js';
import { wantedOutputs } from '../ops/outputs.js';
import { kernelSignature, signatureOf } from '../ops/signatures.js';
import { checkSupported } from '../ops/support.js';
import { Composite, packed } from '../placement/composite.js';
import { CustomDevice } from '../placement/custom-device.js';
import { refusalOf } from '../placement/dispatch.js';
import { waitUpTo } from '../queues/blocking.js';
import type { Context, Handlers } from './context.js';
import { countOf, deliver } from './outputs.js';
import { keep, valueOf } from './tensors.js';

export const deviceHandlers: Handlers<'copy' | 'device.check' | 'device.create' | 'pack' | 'unpack'> = {
  copy: ({ from, session: source, name, device, replace }, context) =>
    labelled(`copy ${quote(from)}`, () => {
      context.compute();
      const emitter = new EagerEmitter(context, { target: context.target(device) });
      const keepCopy = (copy: () => Handle) => emitter.attempt(() => keep(name, copy(), replace, context));
      if (source == null || source === context.session.id) return keepCopy(() => emitter.copy(context.tensor(from)));
      context.names.checkFree(name, replace);
      return readFrom(source, from, context).then((value) => keepCopy(() => emitter.fresh(value)));
    }),

  'device.check'(command, context) {
    context.task.waits = true;
    const device = context.in(undefined).device(command.device);
    const work = workIn(command, context);
    return new EagerEmitter(context).attempt(() => {
      const refusal = refusalOf(context, device, work);
      if (refusal) throw refusal;
      return () => ({});
    });
  },

  'device.create': ({ name, kind, devices }, { session, task }) =>
    labelled(`device.create ${quote(name)}`, () => {
      session.placement.create(task, name, kind, devices);
      return () => ({});
    }),

  pack: ({ name, inputs, device, replace }, context) =>
    labelled(`pack ${quote(name)}`, () => {
      const emitter = emitterOutsideTraces(context);
      const target = context.target(device);
      if (target && !(target instanceof CustomDevice))
        throw invalid(`${target.name} is no parallel device. Leave "device" out.`);
      const typed = inputs.find((input) => typeof input === 'string' || !isBare(input));
      const dtype = typed === undefined ? undefined : valueOf(context, typed, undefined).dtype;
      const values = inputs.map((input) =>
        valueOf(context, input, isBare(input) && typeof input !== 'string' ? dtype : undefined),
      );
      return emitter.attempt(() => {
        const handles = values.map((value) => emitter.resident(value));
        return keep(
          name,
          target ? target.pack(emitter, handles) : packOnOwnDevices(emitter, handles),
          replace,
          context,
        );
      });
    }),

  unpack: (command, context) =>
    labelled(`unpack ${quote(command.from)}`, () => {
      const emitter = emitterOutsideTraces(context);
      const whole = context.tensor(command.from);
      const { place } = whole;
      if (!(whole instanceof Composite)) throw invalid(`It is a plain tensor on ${place.name}, with no components.`);
      return emitter.attempt(() => {
        const parts =
          place instanceof CustomDevice ? place.unpack(emitter, whole) : whole.parts.map((part) => emitter.fresh(part));
        const count = countOf(command.outputs, parts.length);
        if (count !== parts.length) throw invalid(`It has ${parts.length} components, but "outputs" has ${count}.`);
        return deliver(command, parts, context);
      });
    }),
};

/** The other session may itself be waiting for this one, so the wait is bounded. */
function readFrom(session: string, name: string, context: Context): Promise<HostTensor> {
  const reading = context.session.tenant.sources.read(session, name);
  return context.waitFor(reading, waitUpTo(context, undefined, 'The other session gave no answer'));
}

function workIn(
  { function: name, op, opset, attrs, dtypes, outputs }: Command<'device.check'>,
  context: Context,
): Computation {
  if ((name == null) === (op == null)) throw invalid('device.check takes exactly one of "function" and "op".');
  if (name != null) return { kind: 'call', model: findFunction(context, name).model };
  const signature = kernelSignature(signatureOf(op!, opset ?? undefined));
  return labelled(signature.name, () => {
    checkSupported(signature);
    const given = (dtypes ?? []).map((dtype) => dtype && new Handle(dtype, context.session.placement.cpu));
    const operands = matchOperands(signature, given);
    const attributes = readAttributes(signature, attrs ?? {}, context.shared.options.payload);
    const wanted = wantedOutputs(signature, outputs, operands, attributes);
    return { kind: 'run', graph: resolveOperation(signature, operands, attributes, wanted) };
  });
}

function emitterOutsideTraces(context: Context): EagerEmitter {
  context.computeOutsideTraces('A trace has no packed or parallel tensors. Give them to the call.');
  return new EagerEmitter(context);
}

function packOnOwnDevices(emitter: EagerEmitter, handles: readonly Handle[]): Handle {
  const places = handles.map(({ place }) => place);
  if (places.includes(packed)) throw invalid('A packed tensor cannot be packed again.');
  const twice = findRepeat(places);
  if (twice) throw invalid(`Two inputs are on ${twice.name}, and it takes one for each device.`);
  return emitter.context.hold(
    new Composite(
      packed,
      handles.map((handle) => emitter.fresh(handle)),
    ),
  );
}
