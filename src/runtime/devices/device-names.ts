import { EagerError, quote } from '../../protocol/errors.js';
import type { Device } from './device.js';

export const localTask = '/job:localhost/replica:0/task:0';

const pattern =
  /^(?:\/job:(?<job>[\w-]+|\*))?(?:\/replica:(?<replica>\d+|\*))?(?:\/task:(?<task>\d+|\*))?(?:\/(?:device:)?(?!(?:job|replica|task):)(?<type>[a-z]\w*|\*)(?::(?<index>\d+|\*))?)?$/i;

function partsOf(name: string): Record<string, string | undefined> | undefined {
  const parts = pattern.exec(name === '' || name.startsWith('/') ? name : `/${name}`)?.groups;
  return parts && { ...parts, type: parts.type?.toUpperCase() };
}

/** The first device that a full or partial name fits. A part that is left out or `*` fits anything. */
export function findDevice(devices: readonly Device[], name: string): Device {
  const wanted = partsOf(name);
  const fits = (device: Device): boolean => {
    const actual = partsOf(device.name)!;
    return Object.entries(wanted!).every(
      ([part, value]) => value === undefined || value === '*' || value === actual[part],
    );
  };
  const found = wanted && devices.find(fits);
  if (found) return found;
  const problem = wanted ? `There is no device ${quote(name)}.` : `${quote(name)} is not a device name.`;
  const message = `${problem} The devices are ${devices.map((device) => device.name).join(', ')}.`;
  throw new EagerError('INVALID_ARGUMENT', message, { reason: 'DEVICE_UNKNOWN' });
}
