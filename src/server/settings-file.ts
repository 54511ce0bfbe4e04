import { readFile, stat } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { legacyHookDecode } from '@exodus/bytes/encoding-lite.js';

const maximumBytes = 2 ** 20;

/**
 * A file that the operator has written, as text. Windows PowerShell's `>` writes UTF-16. No message has the path, since
 * by mistake that may be the secret itself.
 */
export async function readSettingsFile(path: string): Promise<string> {
  const unreadable = ({ code }: NodeJS.ErrnoException): never => {
    const hint = /[{\n]/.test(path) ? ' Give its path, and not its content.' : '';
    throw new Error(`The file can't be read (${code}).${hint}`);
  };
  const found = await stat(path).catch(unreadable);
  if (!found.isFile()) throw new Error('It is not a file.');
  if (found.size > maximumBytes) throw new Error(`It is longer than ${maximumBytes} bytes.`);
  return legacyHookDecode(await readFile(path).catch(unreadable));
}

interface Watch {
  readonly milliseconds: number;
  readonly isOver: () => boolean;
  /** Reads the files, and takes up what has changed. */
  readonly reload: () => Promise<void>;
  readonly complain: (cause: string) => void;
}

/**
 * Files are polled, because a ConfigMap or a Secret changes by the swap of a link to a folder further up its path. A
 * mistake counts once it has been read twice in a row, since a writer may be half way through.
 */
export async function watchSettings({ milliseconds, isOver, reload, complain }: Watch): Promise<void> {
  let mistake: { cause: string; sightings: number } | undefined;
  for (;;) {
    await sleep(milliseconds, undefined, { ref: false });
    if (isOver()) return;
    try {
      await reload();
      mistake = undefined;
    } catch (error) {
      const { message: cause } = error as Error;
      if (mistake?.cause !== cause) mistake = { cause, sightings: 0 };
      if (++mistake.sightings === 2) complain(cause);
    }
  }
}

/** Puts the flag before whatever `action` throws. */
export async function settingOf<Value>(flag: string, action: () => Promise<Value>): Promise<Value> {
  try {
    return await action();
  } catch (cause) {
    throw new Error(`${flag}: ${(cause as Error).message}`, { cause });
  }
}
