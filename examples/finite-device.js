/**
 * A plugin device that finds the first op to make a NaN or an infinity.
 *
 *     eagerd serve --plugin examples/finite-device.js
 *     {"type": "device.create", "name": "FINITE:0", "kind": "finite", "devices": ["CPU:0"]}
 *     {"type": "op", "op": "Log", "inputs": [0], "device": "FINITE:0"}
 *
 * Ops follow their inputs onto a custom device, so placing the first one is enough.
 */

/** @type {import('eagerd/plugin').DeviceKind} */
function finite({ devices: [device, ...others], refuse }) {
  if (others.length > 0) refuse('A finite device wraps one device.');

  /** The counting is done where the tensor is, and only the count comes back. */
  function checked(tensor, source, { op, inspect }) {
    if (!tensor.dtype.startsWith('float')) return [tensor];
    const apply = (name, inputs, attrs) => op(name, inputs, { device, attrs })[0];
    const isBad = apply('Or', [apply('IsNaN', [tensor]), apply('IsInf', [tensor])]);
    inspect(apply('ReduceSum', [apply('Cast', [isBad], { to: 'int64' })]), ([count]) => {
      if (count > 0) refuse(`${source} has ${count} that are not finite among its values.`);
    });
    return [tensor];
  }

  return {
    copyIn: (tensor, runtime) => checked(runtime.copy(tensor, device), 'An input', runtime),
    copyOut: ([tensor]) => tensor,
    execute({ name, inputs, run }, runtime) {
      const operands = inputs.map((parts) => parts && parts[0]);
      return run(device, operands).map((output) => checked(output, `The result of ${name}`, runtime));
    },
  };
}

/** @type {import('eagerd/plugin').Plugin} */
export default { version: 1, devices: { finite } };
