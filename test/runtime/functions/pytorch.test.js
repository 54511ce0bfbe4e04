/** The habits of PyTorch's exporters, in models that are small enough to check by eye. */
import t from 'tap';
import { call, importModel, node, weight } from '../../models.js';
import { anyServer, gradient, put, tape } from '../../support.js';
import { fetched } from './support.js';

const server = await anyServer(t);
const integers = (shape, ...values) => weight('int64', shape, values);

t.test('a gradient passes through a piece of a sequence', async (t) => {
  for (const [split, position, keepdims, shape, slopes] of [
    [undefined, -1, 0, [1], [0, 0, 0, 0, 5]],
    [undefined, 1, 1, [1, 1], [0, 2, 0, 0, 0]],
    [integers([], 2), 1, 1, [1, 2], [0, 0, 3, 4, 0]],
    [integers([], 2), 2, 1, [1, 1], [0, 0, 0, 0, 5]],
    [weight('int32', [3], [1, 3, 1]), -2, 1, [1, 3], [0, 2, 3, 4, 0]],
  ]) {
    const pieces = {
      inputs: { x: ['float32', 1, 'n'] },
      weights: { w: weight('float32', [5], () => 1), position: integers([], position), ...(split && { split }) },
      nodes: [
        node('Mul', ['x', 'w'], 'product'),
        node('SplitToSequence', split ? ['product', 'split'] : 'product', 'pieces', { axis: 1, keepdims }),
        node('SequenceAt', ['pieces', 'position'], 'y'),
      ],
      outputs: { y: ['float32', ...shape] },
    };
    const reply = await server.run(
      importModel('f', pieces, { variables: 'f.' }),
      put('x', [[1, 2, 3, 4, 5]]),
      tape('tape'),
      call('f', ['x'], { outputs: ['y'] }),
      gradient('tape', ['y'], ['f.w'], { fetch: true }),
    );
    t.strictSame(fetched(reply), [slopes]);
  }
});

t.test('what comes from no parameter is trained only when it is named', async (t) => {
  const noted = (name, key, value) => ({ name, metadataProps: [{ key, value }] });
  const shapes = { temperature: [], transposed: [2], fused: [2], buffer: [2], mask: [2], epsilon: [] };
  const exported = {
    inputs: { x: ['float32', 2] },
    weights: Object.fromEntries(
      Object.entries(shapes).map(([name, shape]) => [name, weight('float32', shape, () => 1)]),
    ),
    nodes: [node('Sum', ['x', ...Object.keys(shapes)], 'y')],
    outputs: { y: ['float32', 2] },
    metadataProps: [
      {
        key: 'pkg.torch.export.ExportedProgram.graph_signature',
        value:
          "p_0: PARAMETER target='temperature'\np_1: PARAMETER target='linear.weight'\nb_0: BUFFER target='buffer'",
      },
    ],
    valueInfo: [
      noted('transposed', 'pkg.onnxscript.optimizer.folded_from', "['linear.weight']"),
      noted('mask', 'pkg.onnxscript.optimizer.folded_from', "['arange', 'val_1']"),
      noted('buffer', 'pkg.torch.export.graph_signature.InputSpec.kind', 'BUFFER'),
    ],
  };
  const { results } = await server.run(
    importModel('f', exported, { variables: 'f.' }),
    importModel('g', exported, { variables: 'g.', trainable: ['buffer'] }),
  );
  t.strictSame(
    results.map(({ variables }) => variables),
    [['f.temperature', 'f.transposed', 'f.fused'], ['g.buffer']],
  );
});
