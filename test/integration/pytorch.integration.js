/** Models that PyTorch exports give PyTorch's outputs, and its gradient for every weight. */
import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import { fromBinary } from '@bufbuild/protobuf';
import { ModelProtoSchema } from 'onnx-buf';
import t from 'tap';
import { viewAs } from '../../dist/protocol/tensor.js';
import { environments, pythonWith } from '../../scripts/conda.js';
import { inScope } from '../client/support.js';
import { serve } from '../support.js';

const tolerance = 1e-3;

const folder = t.testdir();
const script = fileURLToPath(new URL('pytorch.py', import.meta.url));
execFileSync(pythonWith(environments.peers), ['-B', '-W', 'ignore', script, folder], { timeout: 120_000 });
const server = await serve(t);

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value, key)]));

function readExpectations(name) {
  return JSON.parse(readFileSync(join(folder, `${name}.json`)), (_, value) => {
    if (value.base64 === undefined) return value;
    const { dtype, shape, base64 } = value;
    return { dtype, shape, data: viewAs(dtype, new Uint8Array(Buffer.from(base64, 'base64'))) };
  });
}

/** The newer exporter stores a linear layer's weight transposed and renamed, and notes where it came from. */
function transposedParameter({ valueInfo }, weight) {
  const notes = valueInfo.find(({ name }) => name === weight)?.metadataProps ?? [];
  return notes.find(({ key }) => key.endsWith('folded_from'))?.value.split("'")[1];
}

/** The bound is absolute, and tighter for a tensor whose values are all below 1, so that zeros never pass for them. */
async function expectClose(t, kind, tensors, expected) {
  t.strictSame(Object.keys(tensors).toSorted(), Object.keys(expected).toSorted(), `the names of the ${kind}s`);
  for (const [name, wanted] of Object.entries(expected)) {
    const found = await tensors[name].read();
    const size = wanted.data.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    const error = wanted.data.reduce((most, value, at) => Math.max(most, Math.abs(found.data[at] - value)), 0);
    const agrees = String(found.shape) === String(wanted.shape) && error < tolerance * Math.min(size, 1);
    t.ok(agrees, `the ${kind} ${name}`, { error, size, shapes: [found.shape, wanted.shape] });
  }
}

for (const [name, operators] of Object.entries({
  resnet: ['Conv', 'BatchNormalization', 'MaxPool'],
  transformer: ['Gather', 'Softmax', 'Where', 'LayerNormalization'],
  lstm: ['LSTM'],
  'transformer-dynamo': ['Gather', 'Softmax', 'Where', 'LayerNormalization'],
})) {
  const bytes = readFileSync(join(folder, `${name}.onnx`));
  const expected = readExpectations(name);

  const agreesWithPyTorch = async (t, { importFunction, tensor, tape, transpose }) => {
    const { graph } = fromBinary(ModelProtoSchema, bytes);
    const missing = operators.filter((operator) => !graph.node.some(({ opType }) => opType === operator));
    t.strictSame(missing, [], 'the export has the operators that it is meant to try');

    const model = await importFunction(bytes, { variables: true });
    const inputs = mapValues(expected.inputs, (input) => tensor(input.data, input));
    const floats = mapValues(expected.inputGradients, (_, input) => inputs[input]);
    const { outputs, gradients } = tape(
      ({ call, gradient }) => {
        const outputs = call(model, inputs);
        const { outputGradients } = expected;
        return { outputs, gradients: gradient(outputs, { floats, weights: model.variables }, { outputGradients }) };
      },
      { watch: floats },
    );
    await expectClose(t, 'output', outputs, expected.outputs);
    await expectClose(t, 'input gradient', gradients.floats, expected.inputGradients);
    const byParameter = Object.entries(gradients.weights).map(([weight, gradient]) => {
      const parameter = transposedParameter(graph, weight);
      return parameter ? [parameter, transpose(gradient)] : [weight, gradient];
    });
    await expectClose(t, 'weight gradient', Object.fromEntries(byParameter), expected.weightGradients);

    if (name !== 'resnet') return;
    const statistics = graph.initializer.map((weight) => weight.name).filter((each) => /running_/.test(each));
    t.equal(statistics.length, 18);
    t.strictSame(
      statistics.filter((each) => each in model.variables),
      [],
      'running statistics are not variables',
    );
  };
  t.test(name, inScope(server, agreesWithPyTorch));
}
