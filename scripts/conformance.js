/** Sends each one-operator case in a folder of ONNX's operator tests through the service, and checks the answers. */
import { isFloat } from '../dist/protocol/dtypes.js';
import { stringifyJson } from '../dist/protocol/json-output.js';
import { decodeTensor, encodeTensor } from '../dist/protocol/tensor-json.js';
import { formatShape, sameShape } from '../dist/protocol/tensor.js';
import { elementsOf } from '../dist/protocol/values.js';
import { caseCommand, readCase, selectedCases } from './onnx-cases.js';
import { startServer } from './server-process.js';

const program = caseCommand('npm run conformance --')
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

async function check(url, { op, opset, attrs, dataSets }) {
  if (dataSets.length === 0) return 'it has no test data';
  for (const { inputs, outputs } of dataSets) {
    const response = await fetch(`${url}/v1/ops/${op}`, {
      method: 'POST',
      headers: process.env.EAGERD_TOKEN ? { authorization: `Bearer ${process.env.EAGERD_TOKEN}` } : {},
      body: stringifyJson({
        inputs: inputs.map((input) => input && encodeTensor(input, 'base64')),
        outputs: outputs.map((output, position) => output && `output${position}`),
        attrs,
        opset,
        fetch: 'base64',
      }),
    });
    const reply = await response.json();
    if (reply.error) return `${reply.error.code}: ${reply.error.message}`;
    for (const [position, expected] of outputs.entries()) {
      const problem = expected && difference(decodeTensor(reply.outputs[position]), expected);
      if (problem) return `output ${position}: ${problem}`;
    }
  }
  return undefined;
}

const server = options.url ? undefined : await startServer([], { keepLogs: false });
const counts = { passed: 0, failed: 0, skipped: 0 };
for (const { name, path } of selectedCases(program)) {
  const testCase = readCase(path);
  const problem = testCase.skipped ? undefined : await check(options.url ?? server.url, testCase);
  if (problem) console.log(`FAIL ${name}: ${problem}`);
  counts[testCase.skipped ? 'skipped' : problem ? 'failed' : 'passed']++;
}
await server?.stop();

console.log(`conformance: ${counts.passed} passed, ${counts.failed} failed, ${counts.skipped} skipped`);
process.exitCode = counts.failed > 0 || counts.passed === 0 ? 1 : 0;
