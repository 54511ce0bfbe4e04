import { EagerError, invalid, labelled, quote } from '../../protocol/errors.js';
import { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { isBare } from '../ops/operands.js';
import { Composite, packed } from '../placement/composite.js';
import { CustomDevice } from '../placement/custom-device.js';
import type { Context, Handlers } from './context.js';
import { deliver } from './outputs.js';
import { keep, valueOf } from './tensors.js';

export const deviceHandlers: Handlers<'copy' | 'device.create' | 'pack' | 'unpack'> = {
  copy: ({ from, name, device, replace }, context) =>
    labelled(`copy ${quote(from)}`, () => {
      context.compute();
      const emitter = new EagerEmitter(context, { target: context.target(device) });
      return emitter.attempt(() => keep(name, emitter.copy(context.tensor(from)), replace, context));
    }),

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
        const count = Array.isArray(command.outputs) ? command.outputs.length : (command.outputs ?? parts.length);
        if (count !== parts.length) throw invalid(`It has ${parts.length} components, but "outputs" has ${count}.`);
        return deliver(command, parts, context);
      });
    }),
};

function emitterOutsideTraces(context: Context): EagerEmitter {
  context.compute();
  if (!context.trace) return new EagerEmitter(context);
  throw new EagerError('FAILED_PRECONDITION', 'A trace has no packed or parallel tensors. Give them to the call.');
}

function packOnOwnDevices(emitter: EagerEmitter, handles: readonly Handle[]): Handle {
  const seen = new Set();
  for (const { place } of handles) {
    if (place === packed) throw invalid('A packed tensor cannot be packed again.');
    if (seen.size === seen.add(place).size)
      throw invalid(`Two inputs are on ${place.name}, and it takes one for each device.`);
  }
  return emitter.context.hold(
    new Composite(
      packed,
      handles.map((handle) => emitter.fresh(handle)),
    ),
  );
}
