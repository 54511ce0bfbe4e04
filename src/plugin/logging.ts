import type { DeviceKind } from './index.js';

/** Passes everything on to one device, and logs it. */
export const logging: DeviceKind = ({ devices, log, refuse }) => {
  const [device] = devices;
  if (devices.length !== 1) refuse(`A logging device wraps one device, not ${devices.length}.`);
  return {
    copyIn(tensor, runtime) {
      log({ from: tensor.device }, 'copied in');
      return [runtime.copy(tensor, device!)];
    },
    copyOut([part]) {
      log({}, 'copied out');
      return part!;
    },
    execute({ name, inputs, run }) {
      const outputs = run(
        device!,
        inputs.map((parts) => parts && parts[0]!),
      );
      log({ op: name }, 'executed');
      return outputs.map((output) => [output]);
    },
  };
};
