/** Sends each case in a folder of ONNX's operator tests through the service, and checks the answers. */
import { Option } from 'commander';
import { isFloat } from '../dist/protocol/dtypes.js';
import { decodeTensor, encodeTensor } from '../dist/protocol/tensor-json.js';
import { formatShape, sameShape } from '../dist/protocol/tensor.js';
import { elementsOf } from '../dist/protocol/values.js';
import { clusteredOps, padding, runRepeatedly } from './clustered.js';
import { gpuOption, startGpuServer } from './gpu-server.js';
import { caseCommand, readCase, readModelCase, selectedCases } from './onnx-cases.js';
import { Refusal, requester } from './request.js';
import { startServer } from './server-process.js';

const modes = {
  op: { read: readCase, run: runOp },
  import: { read: readModelCase, run: ({ bytes }, dataSet) => runModel(bytes.toString('base64'), dataSet) },
  trace: { read: readModelCase, run: async ({ bytes }, dataSet) => runModel(await retrace(bytes, dataSet), dataSet) },
};

const program = caseCommand('npm run conformance --')
  .addOption(
    new Option('--mode <mode>', 'send a case as one op; import and call it; or also trace it and import the export')
      .choices(Object.keys(modes))
      .default('op'),
  )
  .addOption(
    new Option('--clustered', 'repeat each op until it runs in a compiled cluster, if it can').conflicts([
      'mode',
      'url',
    ]),
  )
  .option('--device <name>', 'run each case there, or on the CPU if that device cannot, and count both')
  .addOption(gpuOption('the provider for the server that it starts'))
  .option('--url <url>', 'use this running server, with the token in EAGERD_TOKEN, and start none')
  .parse();
const options = program.opts();

/** ONNX's own tolerances. */
const [relativeTolerance, absoluteTolerance] = [1e-3, 1e-7];

function difference(actual, expected) {
  if (actual.dtype !== expected.dtype) return `the dtype is ${actual.dtype}, not ${expected.dtype}`;
  if (!sameShape(actual.shape, expected.shape)) {
    return `the shape is ${formatShape(actual.shape)}, not ${formatShape(expected.shape)}`;
  }
  const [found, wanted] = [elementsOf(actual), elementsOf(expected)];
  const isClose = (value, right) =>
    Object.is(value, right) ||
    (isFloat(actual.dtype) &&
      Number.isFinite(right) &&
      Math.abs(value - right) <= absoluteTolerance + relativeTolerance * Math.abs(right));
  const index = found.findIndex((value, position) => !isClose(value, wanted[position]));
  return index < 0 ? undefined : `element ${index} is ${found[index]}, not ${wanted[index]}`;
}

async function lastResult(...commands) {
  if (!options.device) return (await post('/v1/run', { commands })).results.at(-1);
  const { id } = await post('/v1/sessions', { device: options.device, softPlacement: true });
  try {
    return (await post(`/v1/sessions/${id}/commands`, { commands })).results.at(-1);
  } finally {
    await post(`/v1/sessions/${id}`, undefined, 'DELETE');
  }
}

async function runClustered(testCase, { inputs, outputs }) {
  const { op, opset, attrs } = testCase;
  const puts = inputs.flatMap((input, at) =>
    input ? { type: 'put', name: `input${at}`, value: encodeTensor(input, 'base64') } : [],
  );
  const operands = inputs.map((input, at) => input && `input${at}`);
  const names = outputs.map((output, at) => output && `output${at}`);
  // A Slice joins only the cluster that makes its data.
  const lead = op === 'Slice' ? [{ type: 'op', op: 'Identity', inputs: [operands[0]], outputs: ['data'] }] : [];
  if (op === 'Slice') operands[0] = 'data';
  const commands = [...lead, { type: 'op', op, inputs: operands, outputs: names, attrs, opset }, ...padding('one', 7)];
  const { tensors, profile } = await runRepeatedly(post, {
    device: options.device,
    setup: [...puts, { type: 'put', name: 'one', value: 1 }],
    commands,
    outputs: names.filter(Boolean),
    rounds: 15,
  });
  testCase.isClustered = clusteredOps(profile).includes(op);
  return { outputs: names.map((name) => name && tensors.shift()) };
}

function runOp({ op, opset, attrs }, { inputs, outputs }) {
  const fields = {
    inputs: inputs.map((input) => input && encodeTensor(input, 'base64')),
    outputs: outputs.map((output, position) => output && `output${position}`),
    attrs,
    opset,
    fetch: 'base64',
  };
  return options.device ? lastResult({ type: 'op', op, ...fields }) : post(`/v1/ops/${op}`, fields);
}

function runModel(onnx, { inputs }) {
  const operands = [...inputs.values()].map((input) => encodeTensor(input, 'base64'));
  return lastResult(
    { type: 'function.import', name: 'model', onnx },
    { type: 'call', function: 'model', inputs: operands, fetch: 'base64' },
  );
}

/** The export of a trace that does nothing but call the model. */
async function retrace(bytes, dataSet) {
  const inputs = [...dataSet.inputs.values()].map(({ dtype, shape }, at) => ({ name: `input${at}`, dtype, shape }));
  const outputs = [...dataSet.outputs.keys()].map((_, at) => `output${at}`);
  const { onnx } = await lastResult(
    { type: 'function.import', name: 'model', onnx: bytes.toString('base64') },
    { type: 'trace.start', name: 'traced', inputs },
    { type: 'call', function: 'model', inputs: inputs.map(({ name }) => name), outputs },
    { type: 'trace.end', outputs },
    { type: 'function.export', name: 'traced' },
  );
  return onnx;
}

/** Adds to `places` the devices that the outputs' handles name. */
async function check(testCase, places) {
  if (testCase.dataSets.length === 0) return 'it has no test data';
  for (const dataSet of testCase.dataSets) {
    const reply = await mode.run(testCase, dataSet).catch((error) => {
      if (error instanceof Refusal) return error;
      throw error;
    });
    if (reply instanceof Refusal) return `${reply.code}: ${reply.message}`;
    for (const [position, expected] of [...dataSet.outputs.values()].entries()) {
      if (expected) places.add(reply.outputs[position].device);
      const problem = expected && difference(decodeTensor(reply.outputs[position]), expected);
      if (problem) return `output ${position}: ${problem}`;
    }
  }
  return undefined;
}

const mode = options.clustered ? { read: readCase, run: runClustered } : modes[options.mode];
const start = () => (options.gpu ? startGpuServer(options.gpu) : startServer([], { keepLogs: false }));
const server = options.url ? undefined : await start();
const post = requester(options.url ?? server.url, process.env.EAGERD_TOKEN);
// Soft placement would take a device that does not exist for the CPU, so this asks without it.
const put = { type: 'put', name: 'probe', value: 0, device: options.device };
const [{ device }] = (await post('/v1/run', { commands: [put] }).catch(({ message }) => program.error(message)))
  .results;
let [passedThere, passedClustered] = [0, 0];
const counts = { passed: 0, failed: 0, skipped: 0 };
for (const { name, path } of selectedCases(program)) {
  const testCase = mode.read(path);
  const places = new Set();
  const problem = testCase.skipped ? undefined : await check(testCase, places);
  if (!problem && !testCase.skipped && (!options.device || places.has(device))) passedThere++;
  if (!problem && testCase.isClustered) passedClustered++;
  if (problem) console.log(`FAIL ${name}: ${problem}`);
  counts[testCase.skipped ? 'skipped' : problem ? 'failed' : 'passed']++;
}
await server?.stop();

console.log(`conformance: ${counts.passed} passed, ${counts.failed} failed, ${counts.skipped} skipped`);
if (options.device)
  console.log(`of those that passed, ${passedThere} ran on ${device} and ${counts.passed - passedThere} on the CPU`);
if (options.clustered) console.log(`of those that passed, ${passedClustered} ran in a cluster`);
// Every case that a list names is meant to run as a model.
const isIncomplete = options.only && options.mode !== 'op' && counts.skipped > 0;
const isUnclustered = options.clustered && passedClustered === 0;
process.exitCode = counts.failed > 0 || passedThere === 0 || isIncomplete || isUnclustered ? 1 : 0;
