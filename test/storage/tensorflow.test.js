import { cpSync, mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { crc32c } from '@node-rs/crc32';
import t from 'tap';
import { EagerError } from '../../dist/protocol/errors.js';
import { findTensorFlow } from '../../dist/storage/checkpoints/tensorflow/index.js';
import { bandsOf } from '../../dist/storage/checkpoints/tensorflow/slices.js';
import { localFiles } from './local-files.js';
import {
  bigEndian,
  compressed,
  contentsOf,
  expected,
  filesIn,
  fixtures,
  inMemory,
  onlyShard,
  rowsIn,
  tableOf,
  valuesOf,
  withChecksum,
  withNumber,
} from './tensorflow/support.js';

const at = (uri, root = fixtures) => localFiles(root).locate(uri);
const filesOf = (folder) => filesIn(join(fixtures, folder));
const dataLoss = (message) => ({ code: 'DATA_LOSS', message });

async function restore(location, name) {
  const checkpoint = await findTensorFlow(location);
  return valuesOf(checkpoint.tensors.get(name)).finally(() => checkpoint.close());
}

/** The checkpoint of every dtype, with one value of its index changed. */
async function withEntry(name, change, files = filesOf('dtypes')) {
  const rows = (await rowsIn(files)).map(([key, value]) => [key, key === name ? change(value) : value]);
  return inMemory({ ...files, 'model.index': tableOf(rows) });
}

t.test('each layout reads as it does in TensorFlow', async (t) => {
  for (const [path, contents] of Object.entries(expected)) t.strictSame(await contentsOf(at(path)), contents, path);
  t.strictSame((await contentsOf(at('sliced_strings'))).strings, expected['dtypes/model'].strings, 'slices of strings');
  for (const rewrite of [compressed, bigEndian]) {
    for (const folder of ['dtypes', 'sliced']) {
      const contents = await contentsOf(inMemory(await rewrite(filesOf(folder))));
      t.strictSame(contents, expected[`${folder}/model`], `${folder}, ${rewrite.name}`);
    }
  }
});

t.test('bands cover a tensor in order, even when a row is larger than one', async (t) => {
  const bands = (shape, limit) => [...bandsOf(shape, limit)].map((band) => `${band.start} ${band.shape}`);
  t.strictSame(bands([5, 2], 5), ['0,0 2,2', '2,0 2,2', '4,0 1,2']);
  t.strictSame(bands([2, 3], 2), ['0,0 1,2', '0,2 1,1', '1,0 1,2', '1,2 1,1']);
});

t.test('what cannot be held fails only when it is restored, and bookkeeping is marked', async (t) => {
  await t.rejects(restore(at('foreign'), 'complex64'), {
    code: 'UNIMPLEMENTED',
    message: /foreign.*dtype "complex64"/,
  });
  await t.rejects(restore(at('dtypes'), 'binary'), { code: 'UNIMPLEMENTED', message: /"binary".*not UTF-8/ });
  const { tensors } = await findTensorFlow(at('managed'));
  t.strictSame(
    [...tensors.values()].filter((tensor) => tensor.isBookkeeping).map((tensor) => tensor.name),
    ['_CHECKPOINTABLE_OBJECT_GRAPH', 'iterator/.ATTRIBUTES/ITERATOR_STATE'],
  );
});

t.test('every path to a checkpoint finds it', async (t) => {
  const paths = {
    named: ['/', '/checkpoint', '/model.ckpt-100', '/model.ckpt-100.index', '/model.ckpt-100.data-00001-of-00003'],
    saved_model: ['/saved_model.pb', '/variables', '/variables/variables'],
  };
  for (const [folder, ends] of Object.entries(paths)) {
    for (const end of ends) t.strictSame(await contentsOf(at(folder + end)), expected[folder], folder + end);
  }
  t.notSame(await contentsOf(at('managed/étape-2')), expected.managed, 'an earlier one');
  for (const path of ['.', 'absent', 'expected.json']) t.equal(await findTensorFlow(at(path)), undefined, path);
  for (const path of ['old', 'old/model.ckpt']) {
    await t.rejects(findTensorFlow(at(path)), { code: 'INVALID_ARGUMENT', message: /\(V1\).*numpy\.savez/ }, path);
  }
});

t.test('a folder says what it lacks', async (t) => {
  const root = t.testdir({
    frozen: { 'saved_model.pb': '' },
    several: { 'a.data-00000-of-00001': '', 'b.data-00000-of-00002': '' },
    oldSharded: {
      checkpoint: 'model_checkpoint_path: "/old/model.ckpt-?????-of-00002"',
      'model.ckpt-00000-of-00002': filesOf('old')['model.ckpt'],
    },
    unindexed: { [onlyShard]: '' },
    unsharded: { 'model.index': filesOf('dtypes')['model.index'] },
  });
  const find = (path) => findTensorFlow(at(path, root));
  await t.rejects(find('frozen'), { code: 'NOT_FOUND', message: /no variables\/variables\.index/ });
  await t.rejects(find('several'), { code: 'INVALID_ARGUMENT', message: /"a" and "b"/ });
  await t.rejects(find('oldSharded'), { code: 'INVALID_ARGUMENT', message: /\(V1\)/ });
  await t.rejects(find('unindexed'), { code: 'NOT_FOUND', message: /model\.index/ });
  await t.rejects(restore(at('unsharded/model', root), 'int8'), {
    code: 'NOT_FOUND',
    message: /"int8" in "unsharded\/model\.data-00000-of-00001"/,
  });
});

t.test('a `checkpoint` file works wherever it was written, and leads nowhere that is not allowed', async (t) => {
  const outside = t.testdir();
  const root = join(outside, 'data');
  for (const folder of ['data/run', 'data/run/best', 'data/other', 'secret']) {
    cpSync(join(fixtures, folder === 'data/run' ? 'managed' : 'dtypes'), join(outside, folder), { recursive: true });
  }
  mkdirSync(join(root, 'empty'));
  const follow = (text, folder = 'run') => {
    writeFileSync(join(root, folder, 'checkpoint'), text);
    return contentsOf(at(folder, root));
  };
  const field = (path) => `model_checkpoint_path: "${path}"\n`;
  for (const text of [
    field(String.raw`\303\251tape-3`),
    field(String.raw`./\xc3\xa9tape-3`),
    field(String.raw`/home/\"ada\"/run/\u00e9tape-3`),
    field(String.raw`C:\\Users\\ada\\run\\étape-3`),
    field('gs://bucket/run//étape-3'),
    field('logs/run/étape-3'),
    `\ufeffmodel_checkpoint_path:'étape-3'\r\n`,
    `# ${field('étape-2')}all_model_checkpoint_paths: "étape-2"\r\n  ${field('étape-3')}`,
  ]) {
    t.strictSame(await follow(text), expected.managed, JSON.stringify(text));
  }
  for (const path of ['best/model', String.raw`best\\model`, '/old/run/best/model', '../other/model']) {
    t.strictSame(await follow(field(path)), expected['dtypes/model'], path);
  }
  await t.rejects(follow(field('../../secret/model')), { code: 'PERMISSION_DENIED' });
  const error = await follow(field(join(outside, 'secret/model')), 'empty').catch((thrown) => thrown);
  t.match(error, { code: 'NOT_FOUND', message: /"empty\/checkpoint".*"model\.index"/ });
  t.notMatch(error.message, 'secret', "the server's path stays private");
  for (const text of ['', field(''), field('..'), 'model_checkpoint_path: "étape']) {
    await t.rejects(follow(text), dataLoss(/"run\/checkpoint".*model_checkpoint_path/), JSON.stringify(text));
  }
});

t.test('listing reads only the index, and restoring only what is asked for', async (t) => {
  const log = [];
  const checkpoint = await findTensorFlow(inMemory(filesOf('named'), log, 'model.ckpt-100'));
  t.strictSame(new Set(log.splice(0).map(([, name]) => name)), new Set(['model.ckpt-100.index']));
  await valuesOf(checkpoint.tensors.get('dense/rows_bias'));
  await checkpoint.close();
  const shard = 'model.ckpt-100.data-00001-of-00003';
  t.strictSame(log, [
    ['open', shard],
    ['read', shard, 12],
    ['close', shard],
  ]);
});

t.test('a fault names the file and the tensor', async (t) => {
  await t.rejects(restore(at('faulty'), 'gap'), dataLoss(/"gap" in "faulty\/model\.index".*12 elements/));
  await t.rejects(restore(at('faulty'), 'overlap'), dataLoss(/"overlap" in "faulty\/model\.index".*overlap at/));

  const faults = [
    ['int8', (entry) => withNumber(entry, 5, 2 ** 40), /"model\.index".*"int8".*size of 1099511627776 bytes/],
    ['int8', (entry) => withNumber(entry, 4, 2 ** 40), /"int8" in "model\.data.*has only \d+ bytes/],
    ['int8', (entry) => withNumber(entry, 4, -1), /"model\.index".*"int8".*negative/],
    ['int8', (entry) => withNumber(entry, 3, 1), /"model\.index".*"int8".*shard 1/],
    ['int8', (entry) => withChecksum(entry, 0), /"int8" in "model\.data.*checksum/],
    ['int8', (entry) => withNumber(entry, 1, 10), /"int8" in "model\.data.*bool/],
    ['strings', (entry) => withNumber(entry, 5, 2 ** 40), /"strings" in "model\.data.*has only \d+ bytes/],
    ['strings', (entry) => withChecksum(entry, crc32c('other')), /"strings" in "model\.data.*checksum/],
  ];
  for (const [name, change, message] of faults) {
    await t.rejects(restore(await withEntry(name, change), name), dataLoss(message), String(message));
  }
  const newer = await withEntry('', (header) => Buffer.concat([header, Buffer.of(0x1a, 2, 0x10, 2)]));
  await t.rejects(findTensorFlow(newer), { code: 'UNIMPLEMENTED', message: /version 2/ });

  const rows = await rowsIn(filesOf('sliced'));
  const bomb = () => Buffer.of(0xff, 0xff, 0xff, 0xff, 0x07, 0);
  for (const [index, message] of [
    [Buffer.alloc(100), /magic/],
    [tableOf(rows.slice(1)), /no header/],
    [tableOf(rows.toSpliced(1, 1)), /"middle".*slices has no entry/],
    [tableOf([...rows, rows.at(-1)]), /out of order/],
    [tableOf(rows, { snappy: true, alter: bomb }), /more than it can hold/],
  ]) {
    await t.rejects(findTensorFlow(inMemory({ 'model.index': index })), dataLoss(message), String(message));
  }
});

t.test('damage gives the right data or a clean error', async (t) => {
  let state = 7;
  const below = (bound) => Math.floor(((state = (state * 48271) % 0x7fffffff) / 0x7fffffff) * bound);
  const damaged = (bytes) => {
    if (below(4) === 0) return bytes.subarray(0, below(bytes.length));
    const copy = Buffer.from(bytes);
    copy[below(copy.length)] ^= below(2) === 0 ? 1 << below(8) : 1 + below(255);
    return copy;
  };
  const rounds = Number(process.env.DAMAGE_ROUNDS ?? 40);
  const outcomeOf = async (files) => {
    const log = [];
    const outcome = await contentsOf(inMemory(files, log)).catch((error) => error);
    const count = (action) => log.filter(([done]) => done === action).length;
    return count('open') === count('close') ? outcome : new Error('A file was left open.');
  };
  const isClean = (error, codes) => error instanceof EagerError && codes.includes(error.code);

  for (const folder of ['dtypes', 'sliced']) {
    const files = filesOf(folder);
    const rows = await rowsIn(files);
    const wrong = [];
    for (let round = 0; round < rounds; round++) {
      for (const name of Object.keys(files)) {
        const outcome = await outcomeOf({ ...files, [name]: damaged(files[name]) });
        const isRefused = isClean(outcome, ['DATA_LOSS']) && outcome.message.includes(`"${name}"`);
        if (!isRefused && !isDeepStrictEqual(outcome, expected[`${folder}/model`])) wrong.push({ round, outcome });
      }
      // Under a good checksum, damage may make another valid index, so only its errors can be judged.
      for (const snappy of [false, true]) {
        let block = 0;
        const target = below(8) === 0 ? 2 : 0;
        const index = tableOf(rows, { snappy, alter: (bytes) => (block++ === target ? damaged(bytes) : bytes) });
        const outcome = await outcomeOf({ ...files, 'model.index': index });
        const codes = ['DATA_LOSS', 'UNIMPLEMENTED', 'RESOURCE_EXHAUSTED', 'NOT_FOUND'];
        if (outcome instanceof Error && !isClean(outcome, codes)) wrong.push({ round, outcome });
      }
    }
    t.strictSame(wrong, [], folder);
  }
});
