import t from 'tap';
import { anyServer, op, put, startTrace, traced, variable } from '../support.js';

const server = await anyServer(t);

t.test('each list that may hold no repeat names the one that it has', async (t) => {
  const input = { name: 'x', dtype: 'float32', shape: [] };
  const negate = traced('$f', { x: ['float32'] }, [op('Neg', ['x'], ['y'])], 'y');
  const step = { type: 'optimizer.step', kind: 'sgd', variables: ['$v', '$v'], gradients: [1, 1], learningRate: 1 };
  for (const [message, ...commands] of [
    [/"outputs" has the name "\$a" twice/, op('Split', [[1, 2, 3]], ['$a', '$b', '$a'])],
    [/"inputs" has the name "x" twice/, startTrace('$f', {}, { inputs: [input, input] })],
    [/"outputs" has "y" twice/, negate, { type: 'function.cut', from: '$f', name: '$g', outputs: ['y', 'y'] }],
    [/"\$v" is given twice/, variable('$v', 1), step],
    [/Two inputs are on .*CPU:0/, put('$a', 1), put('$b', 2), { type: 'pack', name: '$p', inputs: ['$a', '$b'] }],
  ]) {
    t.match((await server.run(...commands)).error, { code: 'INVALID_ARGUMENT', message });
  }
});

t.test('several outputs may be skipped', async (t) => {
  const { results } = await server.run(op('Split', [[1, 2, 3]], [null, null, '$c'], { fetch: true }));
  t.strictSame(results[0].outputs[2].data, [3]);
});
