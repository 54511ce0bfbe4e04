/** Checks the gradient of each float case in a folder of ONNX's operator tests against central differences, or in traces. */
import { Option } from 'commander';
import { isFloat } from '../dist/protocol/dtypes.js';
import { decodeTensor } from '../dist/protocol/tensor-json.js';
import { elementsOf } from '../dist/protocol/values.js';
import { checkGradients, checkTracedGradients } from '../test/gradient-check.js';
import { clusteredOps, runRepeatedly } from './clustered.js';
import { caseCommand, readCase, selectedCases } from './onnx-cases.js';
import { requester } from './request.js';
import { startServer } from './server-process.js';

const program = caseCommand('npm run gradients --')
  .option('--ops <names>', 'check just these operators', (text) => text.split(','))
  .option('--traced', 'compare with the gradients in a trace with symbolic sizes, and through a call')
  .addOption(
    new Option('--clustered', 'repeat each gradient until its ops run in compiled clusters').conflicts('traced'),
  )
  .parse();
const { ops, traced, clustered } = program.opts();
const check = traced ? checkTracedGradients : checkGradients;
const leastShare = 0.98;

/** Float inputs that set an operator up, or hold statistics, and that no rule differentiates. */
const settings = {
  BatchNormalization: ({ training_mode }) => (training_mode ? [3, 4] : []),
  Dropout: () => [1],
  MelWeightMatrix: () => [3, 4],
  NegativeLogLikelihoodLoss: () => [2],
  OneHot: () => [0, 1],
  Resize: () => [1, 2],
  SoftmaxCrossEntropyLoss: () => [2],
  Upsample: () => [1],
};

const tally = { cases: new Set(), clusteredOps: 0, singleOps: 0 };

async function computeClustered(caseName, { inputs, commands, outputs }) {
  const setup = Object.entries(inputs).map(([name, value]) => ({ type: 'put', name, value }));
  const { tensors, profile } = await runRepeatedly(requester(server.url), { setup, commands, outputs, rounds: 30 });
  if (clusteredOps(profile).length > 0) tally.cases.add(caseName);
  tally.clusteredOps += profile.otherData.clusteredOps;
  tally.singleOps += profile.otherData.singleOps;
  return tensors.map((encoded) => decodeTensor(encoded)).map((tensor) => ({ ...tensor, data: elementsOf(tensor) }));
}

const server = await startServer([], { keepLogs: false });
const counts = { right: 0, wrong: 0, missing: 0 };
for (const { name, path } of selectedCases(program)) {
  const { skipped, op, opset, attrs, dataSets } = readCase(path);
  if (skipped || (ops && !ops.includes(op))) continue;
  const [{ inputs, outputs }] = dataSets;
  const constant = settings[op]?.(attrs) ?? [];
  const isFloatValue = (tensor) => tensor && isFloat(tensor.dtype);
  if (!inputs.some((input, at) => isFloatValue(input) && !constant.includes(at)) || !outputs.some(isFloatValue))
    continue;

  const operands = inputs.map((input) => input && { ...input, data: elementsOf(input) });
  const testCase = { op, opset, attrs, inputs: operands, outputs: outputs.map(Boolean), constant, samples: 4 };
  // Even in float64, it finds its statistics in float32.
  if (op === 'GroupNormalization') testCase.precision = 'float32';
  if (clustered) testCase.compute = (gradient) => computeClustered(name, gradient);
  const { problems, fixed, code, message } = await check(server.url, testCase).catch((error) => error);
  const outcome = code === 'UNIMPLEMENTED' ? 'missing' : problems?.length === 0 ? 'right' : 'wrong';
  if (outcome !== 'right') console.log(`${outcome.toUpperCase()} ${name}: ${problems?.[0] ?? message}`);
  if (fixed?.length > 0) console.log(`FIXED ${name}: ${fixed.join(', ')}`);
  counts[outcome]++;
}
await server.stop();

console.log(`gradients: ${counts.right} passed, ${counts.wrong} failed, ${counts.missing} skipped`);
console.log('A skipped case is one with no gradient.');
if (traced) console.log('FIXED lists the sizes that could not be symbolic.');
if (clustered) {
  const allOps = tally.clusteredOps + tally.singleOps;
  console.log(`${tally.cases.size} cases ran clusters, which held ${tally.clusteredOps} of the ${allOps} ops.`);
}
const isComplete = counts.right / (counts.right + counts.missing) >= leastShare && (!clustered || tally.cases.size > 0);
process.exitCode = counts.wrong === 0 && isComplete ? 0 : 1;
