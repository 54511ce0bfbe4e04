import t from 'tap';
import { call, graph, importModel, node, weight } from '../../models.js';
import {
  assign,
  endTrace,
  eventually,
  gradient,
  isRunning,
  M,
  MM,
  op,
  put,
  read,
  release,
  serve,
  startTrace,
  tape,
  tensor,
  threeByTwo,
  traced,
  variable,
} from '../../support.js';

process.env.ORT_DISABLE_TELEMETRY = '1';

const server = await serve(t);
const [scalar, vector, fetch] = [['float32'], (size) => ['float32', size], true];
const describe = (name) => ({ type: 'describe', name });
const abort = { type: 'trace.abort' };

/** The values that a list's last command fetched, or the list's error. */
function fetched({ error, results }) {
  if (error) return error;
  const last = results.at(-1);
  return last.outputs ? last.outputs.map((output) => output && output.data) : last.data;
}
const last = async (...commands) => fetched(await server.run(...commands));

const sums = traced(
  'sums',
  { a: scalar, b: scalar },
  [op('Add', ['a', 'b'], ['ab']), op('Add', ['b', 'b'], ['bb'])],
  ['ab', 'bb'],
);
const square = traced('square', { x: vector('n') }, [op('Mul', ['x', 'x'], ['y'])], 'y');

t.test('tracing', async (t) => {
  t.test('a function is called by list or by name', async (t) => {
    const session = await server.session();
    const port = (name) => ({ name, dtype: 'float32', shape: [] });
    t.strictSame((await session.run(sums)).results.at(-1), {
      name: 'sums',
      inputs: [port('a'), port('b')],
      outputs: [port('ab'), port('bb')],
      variables: [],
    });
    t.strictSame(fetched(await session.run(call('sums', [2, 3], { fetch }))), [[5], [6]]);
    t.strictSame(
      fetched(await session.run(call('sums', { b: 3, a: 2 }, { outputs: { bb: 'six' } }), read('six'))),
      [6],
    );
    t.strictSame(fetched(await session.run(call('sums', [2, 3], { outputs: [null, '$b'], fetch }))), [null, [6]]);
    t.strictSame((await session.describe()).names, ['sums', 'six'], 'inner names end with the trace');
    await session.run(release('sums', 'six'));
    t.match(await session.describe(), { tensors: 0, bytes: 0 });
    await session.close();
  });

  t.test('outputs may repeat, or be inputs or constants', async (t) => {
    const odd = traced('odd', { x: scalar }, [op('Neg', ['x'], ['y']), put('c', 7)], ['y', 'x', 'y', 'c']);
    t.strictSame(await last(odd, call('odd', [1], { fetch })), [[-1], [1], [-1], [7]]);
    const inPlace = traced('f', { h: scalar }, [op('Neg', ['h'], ['h'], { replace: true })], 'h');
    t.strictSame(await last(inPlace, call('f', { h: 1 }, { outputs: { h: 'h' }, fetch })), [[-1]]);
  });

  t.test('describe gives inferred shapes', async (t) => {
    const shapeAfter = async (sizes, ...commands) => {
      const { error, results } = await server.run(
        startTrace('$f', { x: ['float32', ...sizes] }),
        commands,
        describe('y'),
      );
      return error ?? results.at(-1).shape;
    };
    const product = op('MatMul', ['x', tensor('float32', new Array(8).fill(1), [2, 4])], ['y']);
    t.strictSame(await shapeAfter([3, 2], product), [3, 4]);
    t.strictSame(await shapeAfter(['n', 2], product), ['n', 4]);
    t.strictSame(await shapeAfter([null, 2], product), [null, 4]);
    t.strictSame(await shapeAfter(['n', 2, 3], op('Reshape', ['x', [-1, 6]], ['y'])), ['n', 6]);
    t.strictSame(await shapeAfter(['n'], op('ReduceSum', ['x'], ['y'], { attrs: { keepdims: 0 } })), []);
    t.strictSame(await shapeAfter(['n'], op('NonZero', ['x'], ['y'])), [1, null]);
    t.strictSame(await shapeAfter(['n', 1], op('Squeeze', ['x'], ['y'])), undefined, 'an unknown rank is no scalar');
    const swapped = [op('Shape', ['x'], ['s']), op('Gather', ['s', [1, 0]], ['t']), op('Reshape', ['x', 't'], ['y'])];
    t.strictSame(await shapeAfter(['n', 'm'], ...swapped), ['m', 'n']);
    t.match(await shapeAfter(['n', 3], product), { index: 1, message: /^MatMul: .*\["n",3\]/ });
  });

  t.test('tensors are captured by value, and variables by reference', async (t) => {
    const session = await server.session();
    await session.run(put('c', 10), variable('v', 1), variable('unused', 0));
    const { results } = await session.run(
      traced('f', { x: scalar }, [op('Sum', ['x', 'c', 'v'], ['y']), op('Neg', ['unused'])], 'y'),
    );
    t.strictSame(results.at(-1).variables, ['v']);
    const changes = [put('c', 20, { replace: true }), assign('v', 2), release('c', 'v', 'unused')];
    t.strictSame(fetched(await session.run(changes, call('f', [100], { fetch }))), [[112]]);
    await session.run(release('f'));
    t.match(await session.describe(), { tensors: 0 });
    await session.close();
  });

  t.test('assignments happen on each call, in order, and all or none', async (t) => {
    const session = await server.session();
    await session.run(variable('own', 1), variable('shared', 0, { shared: 'traced' }), variable('row', [0, 0]));
    const body = [
      assign('own', 1, 'add'),
      op('Mul', ['own', 10], ['y']),
      assign('shared', 'y', 'add'),
      op('Gather', [[5, 6], 'i'], ['picked']),
      assign('row', 'picked'),
    ];
    await session.run(traced('f', { i: ['int64', 'n'] }, body, 'y'));
    const state = () => Promise.all(['own', 'shared', 'row'].map(session.values));
    t.strictSame(await state(), [[1], [0], [0, 0]], 'tracing runs nothing');
    t.strictSame(fetched(await session.run(call('f', [[1, 0]]), call('f', [[1, 0]], { fetch }))), [[30]]);
    t.match((await session.run(call('f', [[0, 9]]))).error, {
      message: /^call "f": the node "Gather" \(Gather, made by the op command with index 4, for "picked"\): .*9/,
    });
    t.match((await session.run(call('f', [[0]]))).error, {
      message: /^call "f": It would give the variable "row" the shape \[1\]/,
    });
    t.strictSame(await state(), [[3], [50], [6, 5]]);
    await session.close();
  });

  t.test('a traced training step does what the eager one does', async (t) => {
    const step = [
      tape('$tape'),
      op('MatMul', ['x', 'w'], ['$y']),
      op('ReduceSumSquare', ['$y'], ['$loss'], { attrs: { keepdims: 0 } }),
      gradient('$tape', ['$loss'], ['w'], { outputs: ['$g'] }),
      { type: 'optimizer.step', kind: 'adam', variables: ['w'], gradients: ['$g'], learningRate: 0.1, state: 'adam.' },
    ];
    const [eager, compiled] = [await server.session(), await server.session()];
    await eager.run(variable('w', M));
    const { results } = await compiled.run(variable('w', M), traced('step', { x: ['float32', 'n', 2] }, step, '$loss'));
    t.strictSame(results.at(-1).variables.length, 4, 'the state is made outside');
    for (const batch of [threeByTwo, [[1, -1]], M]) {
      await eager.run(put('x', batch, { replace: true }), step);
      await compiled.run(call('step', [batch], { fetch }));
    }
    const [expected, found] = [await eager.values('w'), await compiled.values('w')];
    t.ok(
      expected.every((value, at) => value !== M.flat()[at] && Math.abs(value - found[at]) < 1e-6),
      `${found}`,
    );
    for (const session of [eager, compiled]) await session.close();
  });

  t.test('functions call functions', async (t) => {
    const fourth = traced(
      'fourth',
      { x: vector(2) },
      [call('square', ['x'], { outputs: ['y'] }), call('square', ['y'], { outputs: ['z'] })],
      'z',
    );
    t.strictSame(await last(square, fourth, release('square'), call('fourth', [[2, 3]], { fetch })), [[16, 81]]);
  });

  t.test('each call draws new numbers, which follow from the seed', async (t) => {
    const draw = (name) => op('RandomUniform', [], [name], { attrs: { shape: [2] } });
    const imported = importModel('g', {
      nodes: [node('RandomNormal', [], 'y', { shape: [2] })],
      outputs: { y: vector(2) },
    });
    const drawn = async () => {
      const session = await server.session({ seed: 7 });
      await session.run(traced('f', {}, [draw('a'), draw('b')], ['a', 'b']), imported);
      const { results } = await session.run(['f', 'f', 'g', 'g'].map((name) => call(name, [], { fetch })));
      await session.close();
      return results.flatMap(({ outputs }) => outputs.flatMap(({ data }) => data));
    };
    const first = await drawn();
    t.equal(new Set(first).size, 12);
    t.strictSame(await drawn(), first);
  });

  for (const async of [false, true]) {
    t.test(`a failed trace can be abandoned (async: ${async})`, async (t) => {
      const session = await server.session({ async });
      await session.run(put('m', M), variable('v', 1), startTrace('f', { x: vector(3) }), op('Neg', ['x'], ['y']));
      t.match(await session.values('y'), { code: 'FAILED_PRECONDITION', message: /in a trace has no value/ });
      t.match(await session.values('v'), { code: 'FAILED_PRECONDITION' });
      t.match((await session.run(variable('w', 1))).error, { message: /before trace.start/ });
      t.match((await session.run(startTrace('f'))).error, { message: /is open/ });
      t.match((await session.run(endTrace('z'))).error, { reason: 'NAME_UNKNOWN' });
      t.match((await session.run(assign('v', 5), op('MatMul', ['x', 'm'], ['z']), { type: 'sync' })).error, {
        message: /MatMul/,
      });
      await session.run(abort, abort, { type: 'executor.clear' });
      t.strictSame(fetched(await session.run(op('MatMul', ['m', 'm'], undefined, { fetch }))), [MM]);
      t.strictSame(await session.values('v'), [1]);
      t.match((await session.run(endTrace('y'))).error, { message: /No trace is open/ });
      await session.run(release('m', 'v'));
      t.match(await session.describe(), { names: [], tensors: 0 });
      await session.close();
    });
  }

  t.test('a trace belongs to its executor, and to its list if its name does', async (t) => {
    const session = await server.session();
    await session.run(
      { type: 'executor.create', name: 'side' },
      startTrace('$f', { x: scalar }),
      op('Neg', ['missing']),
    );
    await session.run(startTrace('g', { x: scalar }, { executor: 'side' }));
    t.strictSame(fetched(await session.run(op('Neg', [1], undefined, { fetch }))), [[-1]]);
    await session.close();
  });

  t.test('a wrong input is named, with what was expected', async (t) => {
    const session = await server.session();
    await session.run(traced('f', { left: ['float32', 'n', 2], right: vector('n') }, [], ['left', 'right']));
    const refusal = async (inputs, rest) => (await session.run(call('f', inputs, rest))).error.message;
    t.equal(await refusal([M]), 'call "f": It takes 2 inputs ("left", "right"), not 1.');
    t.equal(await refusal({ left: M }), 'call "f": The input "right" (float32) is missing.');
    t.equal(await refusal({ left: M, rihgt: 1 }), 'call "f": It has no input "rihgt". Did you mean "right"?');
    t.equal(await refusal([M, tensor('int32', [1, 2])]), 'call "f": The input "right" is int32, but must be float32.');
    t.equal(await refusal([[[1]], [1]]), 'call "f": The input "left" has the shape [1,1], but must have ["n",2].');
    t.match(await refusal([M, [1]]), /where "n" is 2, as in "left"/);
    t.match(await refusal([M, [1, 2]], { outputs: 3 }), /3 were asked for/);
    for (const picked of [
      op(
        'Compress',
        [
          [1, 2],
          [true, false],
        ],
        ['$x'],
      ),
      op('Compress', [M, [true, false]], ['$x'], { attrs: { axis: 0 } }),
    ]) {
      t.match(
        (await session.run(picked, call('f', [M, '$x']))).error,
        { message: /^call "f": The input "right" has the shape/ },
        'also while it is pending',
      );
    }
    await session.close();
  });
});

t.test('gradients through calls', async (t) => {
  t.test('reach inputs, variables and captured tensors, to any order', async (t) => {
    const f = traced(
      'f',
      { x: vector('n'), idle: scalar },
      [op('Pow', ['x', 3], ['cube']), op('Mul', ['cube', 'w'], ['p']), op('Mul', ['p', 'c'], ['y'])],
      'y',
    );
    const start = [
      variable('w', 2),
      put('c', 5),
      f,
      put('x', [1, 2]),
      put('idle', 0),
      tape('outer', ['x']),
      tape('inner', ['x', 'c', 'idle']),
      call('f', ['x', 'idle'], { outputs: ['y'] }),
    ];
    t.strictSame(await last(start, gradient('inner', ['y'], ['x', 'w', 'c', 'idle'], { fetch })), [
      [30, 120],
      [45],
      [18],
      null,
    ]);
    t.strictSame(
      await last(
        start,
        gradient('inner', ['y'], ['x'], { outputs: ['dx'] }),
        gradient('outer', ['dx'], ['x', 'w'], { fetch }),
      ),
      [[60, 120], [75]],
    );
  });

  t.test('stop at StopGradient and at assignments', async (t) => {
    const body = [
      op('StopGradient', ['x'], ['s']),
      assign('v', 'x'),
      op('Mul', ['x', 's'], ['p']),
      op('Add', ['p', 'v'], ['y']),
    ];
    const start = [
      variable('v', 0),
      traced('f', { x: scalar }, body, 'y'),
      put('x', 3),
      tape('t', ['x']),
      call('f', ['x'], { outputs: ['y'] }),
    ];
    t.strictSame(await last(start, gradient('t', ['y'], ['x'], { fetch })), [[3]]);
    t.match(await last(start, gradient('t', ['y'], ['v'], { fetch })), {
      reason: 'GRADIENT_MISSING',
      message: /assigns to "v"/,
    });
  });

  t.test("use the call's own dropout mask", async (t) => {
    const dropout = traced('f', { x: vector(64) }, [op('Dropout', ['x', 0.5, true], ['y'])], 'y');
    const { results } = await server.run(
      dropout,
      put('x', new Array(64).fill(1)),
      tape('t', ['x']),
      call('f', ['x'], { outputs: ['y'], fetch }),
      gradient('t', ['y'], ['x'], { fetch }),
    );
    const [y, dx] = results.slice(-2).map(({ outputs }) => outputs[0].data);
    t.strictSame(new Set(y), new Set([0, 2]));
    t.strictSame(dx, y);
  });

  t.test('follow the shapes and the axes of each call', async (t) => {
    const sum = traced(
      'f',
      { x: ['float32', 'n', 'm'], axes: ['int64', 1] },
      [op('ReduceMean', ['x', 'axes'], ['y'])],
      'y',
    );
    const session = await server.session();
    await session.run(sum);
    const gradientFor = async (x, axis) =>
      fetched(
        await session.run(
          put('$x', x),
          tape('$t', ['$x']),
          call('f', ['$x', [axis]], { outputs: ['$y'] }),
          gradient('$t', ['$y'], ['$x'], { fetch }),
        ),
      );
    t.strictSame(await gradientFor([[1, 2]], 0), [[1, 1]]);
    t.strictSame(await gradientFor([[1, 2]], 1), [[0.5, 0.5]]);
    t.strictSame(await gradientFor([[1, 2, 3, 4]], 1), [[0.25, 0.25, 0.25, 0.25]]);
    await session.close();
  });

  t.test('work inside a trace with symbolic sizes', async (t) => {
    const slope = traced(
      'slope',
      { x: vector('k') },
      [tape('t', ['x']), call('square', ['x'], { outputs: ['y'] }), gradient('t', ['y'], ['x'], { outputs: ['dx'] })],
      'dx',
    );
    t.strictSame(await last(square, slope, call('slope', [[1, 2, 3]], { fetch })), [[2, 4, 6]]);
  });
});

t.test('control flow', async (t) => {
  const branch = (name, command) => traced(name, {}, [command], 'y');
  const branches = [branch('double', op('Mul', ['x', 'w'], ['y'])), branch('cube', op('Pow', ['x', 3], ['y']))].flat();
  const choose = (condition, rest) =>
    op('If', [condition], ['z'], { attrs: { then_branch: 'double', else_branch: 'cube' }, ...rest });

  t.test('If and its gradient, eagerly and in a trace', async (t) => {
    const inTrace = traced('f', { x: scalar, c: ['bool'] }, [branches, choose('c')], 'z');
    for (const [condition, z, dx, dw, ddx] of [
      [true, 6, 2, 3, 0],
      [false, 27, 27, 0, 18],
    ]) {
      const ways = [
        [branches, choose(condition, { fetch })],
        [inTrace, call('f', ['x', condition], { outputs: ['z'], fetch })],
      ];
      for (const [setup, run] of ways) {
        const start = [variable('w', 2), put('x', 3), setup, tape('outer', ['x']), tape('t', ['x']), run].flat();
        t.strictSame(await last(start), [[z]]);
        t.strictSame(await last(start, gradient('t', ['z'], ['x', 'w'], { fetch })), [[dx], [dw]]);
        t.strictSame(
          await last(
            start,
            gradient('t', ['z'], ['x'], { outputs: ['dx'] }),
            gradient('outer', ['dx'], ['x'], { fetch }),
          ),
          [[ddx]],
        );
      }
    }
    t.match(await last(variable('w', 2), inTrace, call('cube', [])), { message: /works only inside that trace/ });
  });

  t.test('operands after the condition go to both branches', async (t) => {
    const negate = traced('negate', { x: vector(2) }, [op('Neg', ['x'], ['y'])], 'y');
    const pick = (...inputs) =>
      op('If', inputs, undefined, { attrs: { then_branch: 'square', else_branch: 'negate' }, fetch });
    t.strictSame(await last(square, negate, pick(true, [2, 3])), [[4, 9]]);
    t.strictSame(await last(square, negate, pick(false, [2, 3])), [[-2, -3]]);
    t.match(await last(square, negate, pick(true)), { message: /takes 2 inputs, not 1/ });
    t.match(await last(square, negate, pick(true, [1, 2, 3])), { message: /must have \[2\]/ });
    t.match(await last(square, sums, op('If', [true], 1, { attrs: { then_branch: 'square', else_branch: 'sums' } })), {
      message: /branches must agree/,
    });
  });

  const counters = { i: ['int64'], go: ['bool'] };
  const doubling = traced(
    'body',
    { ...counters, h: scalar },
    [op('Mul', ['h', 2], ['next']), op('Less', ['next', 20], ['more'])],
    ['more', 'next', 'h'],
  );
  const loop = (inputs, rest) => op('Loop', inputs, ['h', 'rows'], { attrs: { body: 'body' }, replace: true, ...rest });

  t.test('Loop', async (t) => {
    t.strictSame(await last(doubling, loop([3, true, 1], { fetch })), [[8], [1, 2, 4]]);
    t.strictSame(await last(doubling, loop([null, true, 1], { fetch })), [[32], [1, 2, 4, 8, 16]]);
    t.strictSame(await last(doubling, loop([0, null, 1], { fetch })), [[1], []]);
    const inTrace = traced('f', { count: ['int64'] }, [doubling, loop(['count', true, 1])], ['h', 'rows']);
    t.strictSame(await last(inTrace, call('f', [2], { fetch })), [[4], [1, 2]]);
    t.match(await last(doubling, put('x', 1), tape('t', ['x']), loop([3, true, 'x']), gradient('t', ['h'], ['x'])), {
      code: 'UNIMPLEMENTED',
      message: /Loop has no gradient/,
    });
    t.match(await last(square, op('Loop', [1, true], 1, { attrs: { body: 'square' } })), {
      message: /must take \(int64 iteration/,
    });
    t.match(await last(variable('v', 0), traced('body', counters, [assign('v', 1)], 'go'), loop([1, true])), {
      message: /assigns to "v"/,
    });
  });

  t.test('Scan', async (t) => {
    const body = traced(
      'body',
      { sum: vector(2), row: vector(2) },
      [op('Add', ['sum', 'row'], ['next'])],
      ['next', 'next'],
    );
    const scan = (input, attrs, rest) =>
      op('Scan', [[0, 0], input], ['sum', 'sums'], { attrs: { body: 'body', num_scan_inputs: 1, ...attrs }, ...rest });
    t.strictSame(await last(body, scan(threeByTwo, {}, { fetch })), [
      [9, 12],
      [1, 2, 4, 6, 9, 12],
    ]);
    t.strictSame(await last(body, scan(M, { scan_input_axes: [-1], scan_input_directions: [1] }, { fetch })), [
      [3, 7],
      [2, 4, 3, 7],
    ]);
    const { results } = await server.run(
      traced('f', { x: ['float32', 't', 2] }, [body, scan('x')], 'sums'),
      call('f', [M], { fetch }),
    );
    t.strictSame(results.at(-2).outputs[0].shape, ['t', 2]);
    t.strictSame(results.at(-1).outputs[0].data, [1, 2, 4, 6]);
  });

  t.test('each iteration draws other numbers', async (t) => {
    const body = traced('body', counters, [op('RandomUniform', [], ['r'], { attrs: { shape: [1] } })], ['go', 'r']);
    const [rows] = await last(body, op('Loop', [5, true], 1, { attrs: { body: 'body' }, fetch }));
    t.equal(new Set(rows).size, 5);
  });
});

t.test('imported weights', async (t) => {
  const ones = weight('float32', [2], [1, 1]);
  const network = {
    inputs: { x: ['float32', 'n', 2] },
    weights: {
      'body.weight': weight('float32', [2, 2], M.flat()),
      'norm.weight': ones,
      'norm.bias': weight('float32', [2], [0, 0]),
      'head.weight': weight('float32', [2, 1], [1, -1]),
      order: weight('int64', [2], [0, 1]),
    },
    nodes: [
      node('Identity', 'norm.weight', 'norm.running_var'),
      node('MatMul', ['x', 'body.weight'], 'hidden'),
      node('BatchNormalization', ['hidden', 'norm.weight', 'norm.bias', 'norm.bias', 'norm.running_var'], 'normal', {
        epsilon: 1e-20,
      }),
      node('Gather', ['normal', 'order'], 'features', { axis: 1 }),
      node('MatMul', ['features', 'head.weight'], 'y'),
    ],
    outputs: { y: ['float32', 'n', 1] },
  };
  const trainable = async (rest) => {
    const { error, results } = await server.run(importModel('f', network, { variables: 'f/', ...rest }));
    return error?.message ?? results[0].variables;
  };
  const imported = importModel('f', network, { variables: '' });

  t.test('become variables, but statistics never do', async (t) => {
    t.strictSame(await trainable(), ['f/body.weight', 'f/norm.weight', 'f/norm.bias', 'f/head.weight']);
    t.strictSame(await trainable({ trainable: ['norm.*', 'head.weight'] }), [
      'f/norm.weight',
      'f/norm.bias',
      'f/head.weight',
    ]);
    t.strictSame(await trainable({ trainable: ['*d*.w*'] }), ['f/body.weight', 'f/head.weight']);
    t.match(await trainable({ trainable: ['*running*'] }), /"norm.running_var" has no gradient/);
    t.match(await trainable({ trainable: ['head.wieght'] }), /Did you mean "head.weight"/);
    t.match(await trainable({ variables: null, trainable: ['*'] }), /needs "variables"/);
    t.strictSame(
      await last(
        imported,
        assign('norm.weight', [4, 4]),
        assign('norm.bias', [1, 0]),
        call('f', [[[1, 1]]], { fetch }),
      ),
      [[-7]],
      'a statistic that shares their values keeps them',
    );
    t.strictSame(
      await last(
        imported,
        tape('t'),
        call('f', [[[1, 1]]], { outputs: ['y'] }),
        gradient('t', ['y'], ['body.weight', 'norm.weight', 'norm.bias', 'head.weight'], { fetch }),
      ),
      [
        [1, -1, 1, -1],
        [4, -6],
        [1, -1],
        [4, 6],
      ],
    );
  });

  t.test('a failed import leaves the function and the variables that it would have replaced', async (t) => {
    const session = await server.session();
    await session.run(imported, assign('head.weight', [[1], [1]]));
    const broken = {
      ...network,
      nodes: [...network.nodes.slice(0, -1), node('MatMul', ['head.weight', 'head.weight'], 'y', {}, { name: 'head' })],
    };
    t.match((await session.run(importModel('f', broken, { variables: '', replace: true }))).error, {
      message: /^function.import "f": the node "head" \(MatMul\)/,
    });
    t.match((await session.run(importModel('g', network, { variables: '' }))).error, { code: 'ALREADY_EXISTS' });
    t.strictSame(fetched(await session.run(call('f', [[[1, 1]]], { fetch }))), [[10]]);
    await session.close();
  });

  t.test('a function is described and cut', async (t) => {
    const session = await server.session();
    const { results } = await session.run(imported, { type: 'function.describe', name: 'f', values: true });
    t.has(results[1].nodes[0], { op: 'MatMul', inputs: ['x', 'body.weight'], outputs: ['hidden'] });
    t.strictSame(
      results[1].values.find(({ name }) => name === 'features'),
      { name: 'features', dtype: 'float32', shape: ['n', 2] },
    );
    const cut = (name, outputs, inputs) => ({ type: 'function.cut', from: 'f', name, outputs, inputs });
    const parts = await session.run(cut('front', ['hidden', 'x']), cut('back', ['y'], ['features']), release('f'));
    t.strictSame(
      parts.results.slice(0, 2).map(({ inputs, variables }) => [inputs.map(({ name }) => name), variables]),
      [
        [['x'], ['body.weight']],
        [['features'], ['head.weight']],
      ],
    );
    t.strictSame(fetched(await session.run(call('front', [M], { fetch }))), [MM, M.flat()]);
    t.strictSame(fetched(await session.run(assign('head.weight', [[1], [1]]), call('back', [M], { fetch }))), [[3, 7]]);
    t.match(await last(imported, cut('g', ['featrues'])), { code: 'NOT_FOUND', message: /Did you mean "features"/ });
    await session.close();
  });

  t.test('an export holds the current values, and draws numbers of its own', async (t) => {
    const exported = async (...commands) => {
      const { results } = await server.run(...commands, { type: 'function.export', name: 'f' });
      return Buffer.from(results.at(-1).onnx, 'base64');
    };
    const tuned = await exported(imported, assign('head.weight', [[1], [1]]));
    t.strictSame(await last(importModel('g', tuned), call('g', [[[1, 1]]], { fetch })), [[10]]);
    const noisy = await exported(
      put('c', [5, 5]),
      traced('f', {}, [op('RandomUniformLike', ['c'], ['r']), op('Add', ['r', 'c'], ['y'])], 'y'),
    );
    const { InferenceSession } = await import('onnxruntime-node');
    const plain = await InferenceSession.create(noisy);
    const values = [...(await plain.run({})).y.data, ...(await plain.run({})).y.data];
    t.equal(new Set(values).size, 4);
    t.ok(values.every((value) => value >= 5 && value <= 6));
  });

  t.test('a branch on a shape is differentiated as the branch that is taken', async (t) => {
    const branch = (made) => graph({ nodes: [made], outputs: { [made.output[0]]: 'float32' } });
    const squeezing = importModel('f', {
      inputs: { x: ['float32', 'n'] },
      weights: { one: weight('int64', [], [1]), first: weight('int64', [1], [0]) },
      nodes: [
        node('Size', 'x', 'size'),
        node('Equal', ['size', 'one'], 'single'),
        node('If', 'single', 'kept', {
          then_branch: branch(node('Squeeze', ['x', 'first'], 'a')),
          else_branch: branch(node('Identity', 'x', 'b')),
        }),
        node('Mul', ['kept', 'kept'], 'y'),
      ],
      outputs: { y: 'float32' },
    });
    for (const x of [[3], [3, 4]]) {
      t.strictSame(
        await last(
          squeezing,
          put('x', x),
          tape('t', ['x']),
          call('f', ['x'], { outputs: ['y'] }),
          gradient('t', ['y'], ['x'], { fetch }),
        ),
        [x.map((value) => 2 * value)],
      );
    }
  });
});

t.test("a function outlives its engine, and the engine's cache", async (t) => {
  const session = await server.session({ isolation: 'dedicated' });
  const adders = Array.from({ length: 140 }, (_, at) =>
    traced(`add${at}`, { x: scalar }, [op('Add', ['x', at], ['y'])], 'y'),
  );
  const calls = [...adders.keys(), 0, 1].map((at) => call(`add${at}`, [1], { fetch }));
  const { results } = await session.run(adders.flat(), calls);
  t.strictSame(
    results.slice(-3).map(({ outputs }) => outputs[0].data),
    [[140], [1], [2]],
  );
  const [{ incarnation }] = (await session.describe()).devices;
  for (const engine of server.engines.filter(isRunning)) process.kill(engine, 'SIGKILL');
  await eventually(async () => (await session.describe()).devices[0].incarnation !== incarnation);
  t.strictSame(fetched(await session.run(call('add1', [1], { fetch }))), [[2]]);
});
