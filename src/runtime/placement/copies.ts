/** Gets tensors to the devices that need them. */
import { invalid } from '../../protocol/errors.js';
import { RemoteDevice } from '../cluster/remote-device.js';
import type { Context } from '../commands/context.js';
import type { Device, Place } from '../devices/device.js';
import type { EagerEmitter } from '../emitter.js';
import { Handle } from '../handle.js';
import { Step } from '../task.js';
import { SharedVariable } from '../variables/variable.js';
import { Composite, packed } from './composite.js';
import { CustomDevice } from './custom-device.js';

/** A new tensor with the same values on another device. Its bytes pass through this server only if one end is here. */
export function transfer(context: Context, source: Handle, device: Device): Handle {
  if (source.constant && !source.failure) return context.upload(source.constant, device);
  const copy = context.hold(new Handle(source.dtype, device));
  copy.shape = source.shape;
  const { device: origin } = source;
  if (origin instanceof RemoteDevice && device instanceof RemoteDevice) {
    new Step(context.task, device, device.fetching(origin), [source], [copy]);
  } else Step.transfer(context.task, source, copy);
  return copy;
}

/** The tensor itself or its remembered copy, for a step's input. No tape knows of such a copy. */
export function onDevice(context: Context, handle: Handle, device: Device): Handle {
  if (handle.device === device) return handle;
  // Each engine already caches a shared value, for longer than any handle lives.
  const { shared } = handle;
  if (device.recall && shared?.handles.get(handle.device) === handle && !shared.deleted)
    return context.hold(new SharedVariable(shared, device).read());
  return remembered(context, handle, device, () => transfer(context, handle, device));
}

/** What stands for a tensor where a plain one is needed: a packed tensor's component there, or a copy out. */
export function plainFor(emitter: EagerEmitter, handle: Handle, wanted: Place | undefined): Handle {
  if (!(handle instanceof Composite)) return handle;
  const { place, parts } = handle;
  if (place instanceof CustomDevice) {
    const copy = rememberedOffTape(emitter, handle, place, () => place.copyOut(emitter, handle));
    return plainFor(emitter, copy, wanted);
  }
  const part = wanted && handle.partOn(wanted);
  if (part) return part;
  const lead = `A packed tensor has a value on each of ${parts.map(({ place }) => place.name).join(', ')}`;
  throw invalid(wanted ? `${lead}, and none on ${wanted.name}.` : `${lead}. Take them with "unpack".`);
}

/** A packed tensor's component on a device, if it has one there. Any other tensor stands for itself. */
export function unpackedOn(handle: Handle, place: Place | undefined): Handle {
  return (place && handle instanceof Composite && handle.place === packed && handle.partOn(place)) || handle;
}

/** What stands for a tensor on a custom device. */
export function customFor(emitter: EagerEmitter, handle: Handle, device: CustomDevice): Composite {
  const own = handle.place === device ? handle : handle instanceof Composite && handle.partOn(device);
  return (own || rememberedOffTape(emitter, handle, device, () => device.copyIn(emitter, handle))) as Composite;
}

/** A custom device's copies are ops, and a tape must see them. */
function rememberedOffTape(emitter: EagerEmitter, handle: Handle, place: Place, copy: () => Handle): Handle {
  const isFollowed = [...emitter.tapes].some((tape) => tape.follows(handle.components));
  return isFollowed ? copy() : remembered(emitter.context, handle, place, copy);
}

function remembered(context: Context, handle: Handle, place: Place, make: () => Handle): Handle {
  const { executor } = context;
  const known = handle.copies?.get(place);
  // One that another executor is still making could be cancelled, through no fault of this command.
  const isUsable = known?.copy.state === 'ready' || (known?.copy.state === 'pending' && known.executor === executor);
  // One on another task is not marked when its engine dies.
  const era = place instanceof RemoteDevice ? place.task.era : undefined;
  if (isUsable && known.era === era && !handle.failure) return context.hold(known.copy);
  const copy = make();
  (handle.copies ??= new Map()).set(place, { copy: copy.pin(), executor, era });
  known?.copy.unpin();
  return copy;
}
