/** Kinds of device that misbehave, or do the unusual, each in the way that its name says. */
const passing = ([device]) => ({
  copyIn: (tensor, runtime) => [runtime.copy(tensor, device)],
  copyOut: ([part]) => part,
  execute: ({ inputs, run }) =>
    run(
      device,
      inputs.map(([part]) => part),
    ).map((output) => [output]),
});
const executing =
  (execute) =>
  ({ devices }) => ({ ...passing(devices), execute });
const fail = () => {
  throw new Error('It broke in /srv/plugins/mine.js\nand went on');
};
let kept;

export default {
  version: 1,
  devices: {
    throws: executing(fail),
    rejects: executing(async () => fail()),
    forgets: executing(() => []),
    invents: executing(() => [[{ dtype: 'float32' }]]),
    strays: executing(({ inputs, run }) => [run('CPU:1', inputs[0])]),
    hoards: executing(({ inputs: [parts] }) => [(kept ??= parts)]),
    echoes: executing(({ inputs }) => [inputs[0]]),
    looks: executing(({ inputs: [parts] }, runtime) => (runtime.inspect(parts[0], fail), [parts])),
    widens: ({ devices: [device] }) => ({
      ...passing([device]),
      execute: ({ inputs, run }, runtime) =>
        run(
          device,
          inputs.map((parts) => runtime.op('Cast', parts, { device, attrs: { to: 'float64' } })[0]),
        ).map((output) => [output]),
    }),
    stillborn: fail,
    incomplete: () => ({}),
    clings: ({ devices }) => ({ ...passing(devices), close: fail }),
  },
};
