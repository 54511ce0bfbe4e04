/** Takes its values in one moment, and then writes them at leisure, since tensors never change. */
import { PassThrough } from 'node:stream';
import type { Command } from '../../protocol/commands.js';
import { EagerError, invalid, quote, unknownName } from '../../protocol/errors.js';
import { byteLengthOf, bytesOf, type FixedData } from '../../protocol/tensor.js';
import { pieceBytes } from '../../storage/checkpoints/checkpoint.js';
import { isAlsoPrefix } from '../../storage/checkpoints/tensorflow/prefix.js';
import type { Context } from '../commands/context.js';
import type { Given } from '../commands/given.js';
import { Handle } from '../handle.js';
import { Failure } from '../names.js';
import { Composite } from '../placement/composite.js';
import { SharedVariable, Variable } from '../variables/variable.js';
import { Meter } from './meter.js';

/** Other programs go by the extension, and would take the file for what it is not. */
const otherFormats = /\.(npz|npy|pt|pth|pkl|onnx|json|index|h5|keras|gguf)$/i;

export async function save({ uri, tensors, prefix }: Command<'checkpoint.save'>, context: Context): Promise<void> {
  const location = context.session.files.locate(uri);
  if (otherFormats.test(location.name))
    throw invalid('A checkpoint is saved as safetensors, so end its name in .safetensors.');
  const pairs = tensors ? Object.entries(tensors) : everything(prefix!, context);
  if (pairs.length === 0) throw invalid('"tensors" is empty, so there is nothing to save.');
  const values = pairs.map(([, name]) => snapshotOf(name, context));

  await context.catchUp();
  await context.untilOperandsReady();
  context.task.hasRun = true;
  for (const [position, value] of values.entries()) {
    if (value instanceof Handle && value.failure)
      throw value.failure.within(`The tensor ${quote(pairs[position]![1])} had failed`);
  }
  if (await context.waitFor(isAlsoPrefix(location)))
    throw invalid('That is the prefix of a TensorFlow checkpoint. Save under a name that ends in .safetensors.');
  const { safetensorsLayout } = await context.waitFor(import('../../storage/checkpoints/safetensors.js'));
  const { header, order, size } = safetensorsLayout(
    values.map(({ dtype, shape }, at) => ({ name: pairs[at]![0], dtype, shape: shape! })),
  );

  const pieces = new PassThrough({ objectMode: true, highWaterMark: 1 }).on('error', () => {});
  const written = location.write(pieces, size);
  // A file that cannot be written takes no more pieces.
  const failed = written.then(() => new Promise<never>(() => {}));
  const write = (bytes: Uint8Array): Promise<void> => {
    const taken = new Promise<void>((resolve) => pieces.write(bytes, (error) => error ?? resolve()));
    return context.waitFor(Promise.race([taken, failed]));
  };
  try {
    await transfer(
      context,
      header,
      order.map((position) => values[position]!),
      write,
    );
    pieces.end();
    await context.waitFor(written);
  } finally {
    pieces.destroy(new EagerError('CANCELLED', 'The save was given up.'));
  }
}

function everything(prefix: string, { names }: Context): [stored: string, name: string][] {
  const found = names
    .startingWith(prefix)
    .filter(([, resource]) => [Variable, Handle, Failure].some((kind) => resource instanceof kind));
  if (found.length > 0) return found.map(([name]) => [name.slice(prefix.length), name]);
  throw unknownName(prefix, `No tensor or variable has a name that begins with ${quote(prefix)}.`);
}

/** No tape watches what is only saved. */
function snapshotOf(name: string, context: Context): Given {
  const resource = context.names.find(name);
  if (resource instanceof SharedVariable) return resource.value.lend();
  const value = resource instanceof Variable ? context.hold(resource.read(context.task)) : context.tensor(name);
  if (value instanceof Composite && value.parts.length > 1)
    throw invalid(`${quote(name)} has a value on each of several devices. Save one from "unpack".`);
  return value;
}

const sizeOf = (value: Given): number => (value instanceof Handle ? value.byteLength! : byteLengthOf(value));

async function transfer(
  context: Context,
  header: Uint8Array,
  values: readonly Given[],
  write: (bytes: Uint8Array) => Promise<void>,
): Promise<void> {
  const meter = new Meter(context, values.map(sizeOf));
  await write(header);
  for (const batch of batchesOf(values)) {
    const fetched = await context.fetch(batch.filter((value) => value instanceof Handle));
    for (const value of batch) {
      const isOwn = value instanceof Handle;
      const bytes = bytesOf((isOwn ? fetched.shift()! : value).data as FixedData);
      for (let offset = 0; offset < bytes.length; offset += pieceBytes) {
        // A piece is handed over, and a shared variable's bytes are only lent.
        const piece = isOwn ? bytes.subarray(offset, offset + pieceBytes) : bytes.slice(offset, offset + pieceBytes);
        const { length } = piece;
        await write(piece);
        meter.advance(length, 0);
      }
      meter.advance(0, 1);
    }
  }
}

/** Small tensors are fetched together, which saves a round trip for each. */
function batchesOf(values: readonly Given[]): Given[][] {
  const batches: Given[][] = [];
  let room = 0;
  for (const value of values) {
    if (room <= 0) {
      batches.push([]);
      room = pieceBytes;
    }
    batches.at(-1)!.push(value);
    room -= sizeOf(value);
  }
  return batches;
}
