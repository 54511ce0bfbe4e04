/** Opens a checkpoint for a command, and finds tensors in it. */
import { quote, unknownName } from '../../protocol/errors.js';
import { didYouMean } from '../../protocol/suggest.js';
import type { Checkpoint, StoredTensor } from '../../storage/checkpoints/checkpoint.js';
import type { Context } from '../commands/context.js';

/** The file is opened only after the commands that may write it, and is closed however `use` ends. */
export async function withCheckpoint<Result>(
  context: Context,
  uri: string,
  use: (checkpoint: Checkpoint) => Result | Promise<Result>,
): Promise<Result> {
  const { session, task } = context;
  const location = session.files.locate(uri);
  await context.catchUp();
  // Work that was queued behind a restore that failed must not go on without it.
  task.hasRun = task.computes;
  const opening = import('../../storage/checkpoints/open.js').then(({ openCheckpoint }) => openCheckpoint(location));
  try {
    return await use(await context.waitFor(opening));
  } finally {
    opening.then((checkpoint) => checkpoint.close()).catch(() => {});
  }
}

export function storedIn({ tensors }: Checkpoint, name: string): StoredTensor {
  const stored = tensors.get(name);
  if (stored) return stored;
  // An object-based checkpoint's names have a suffix that people leave out.
  const longer = [...tensors.keys()].find((known) => known.startsWith(`${name}/.`));
  const hint = longer === undefined ? didYouMean(name, tensors.keys()) : ` Did you mean ${JSON.stringify(longer)}?`;
  throw unknownName(name, `It has no tensor ${quote(name)}.${hint}`);
}
