import { readFile, stat } from 'node:fs/promises';
import { legacyHookDecode } from '@exodus/bytes/encoding-lite.js';
import { quote } from '../protocol/errors.js';

const maximumBytes = 2 ** 20;

/** A file that the operator has written, as text. Windows PowerShell's `>` writes UTF-16. */
export async function readSettingsFile(path: string): Promise<string> {
  const unreadable = ({ code }: NodeJS.ErrnoException): never => {
    throw new Error(`${quote(path)} can't be read (${code}).`);
  };
  const found = await stat(path).catch(unreadable);
  if (!found.isFile()) throw new Error(`${quote(path)} is not a file.`);
  if (found.size > maximumBytes) throw new Error(`It is longer than ${maximumBytes} bytes.`);
  return legacyHookDecode(await readFile(path).catch(unreadable));
}

/** Puts the flag before whatever `action` throws. */
export async function settingOf<Value>(flag: string, action: () => Promise<Value>): Promise<Value> {
  try {
    return await action();
  } catch (cause) {
    throw new Error(`${flag}: ${(cause as Error).message}`, { cause });
  }
}
