/** The files that callers may name, by `uri`. */
import { fileURLToPath } from 'node:url';
import { EagerError, invalid, quote, within } from '../protocol/errors.js';
import type { Folder } from './folder.js';

/** A colon is a common part of a file's name, as in a time, so it ends a scheme only before a slash. */
const schemePattern = /^(file:|[a-z][a-z\d+.-]+:(?=\/))/i;

export class Files {
  constructor(private readonly dataFolder: Folder | undefined) {}

  read(uri: string): Promise<Uint8Array> {
    return this.#at(uri, `Reading ${quote(uri)}`, (folder, path) => folder.read(path));
  }

  /** Reads part of a file that the model at `uri` refers to, which must be in that model's folder or below it. */
  readBeside(uri: string, location: string, offset: number, length: number | undefined): Promise<Uint8Array> {
    return this.#at(uri, `Reading ${quote(location)} beside ${quote(uri)}`, async (folder, path) =>
      (await folder.around(path, "the model's folder")).read(location, { offset, length }),
    );
  }

  /** Replaces the file atomically, and makes the folders that lead to it. */
  write(uri: string, bytes: Uint8Array): Promise<void> {
    return this.#at(uri, `Writing ${quote(uri)}`, (folder, path) => folder.write(path, bytes));
  }

  async #at<Value>(
    uri: string,
    doing: string,
    action: (folder: Folder, path: string) => Promise<Value>,
  ): Promise<Value> {
    try {
      const path = localPath(uri);
      if (!this.dataFolder) {
        throw new EagerError(
          'FAILED_PRECONDITION',
          'The server has no files, because it was started without --data-dir.',
        );
      }
      return await action(this.dataFolder, path);
    } catch (error) {
      throw within(doing, error);
    }
  }
}

function localPath(uri: string): string {
  const scheme = schemePattern.exec(uri)?.[0].toLowerCase();
  if (scheme === undefined) return uri;
  if (scheme !== 'file:') {
    throw new EagerError(
      'UNIMPLEMENTED',
      `The scheme ${quote(scheme)} is not supported. Give a path under --data-dir.`,
    );
  }
  try {
    const rest = uri.slice(scheme.length);
    return rest.startsWith('/') ? fileURLToPath(uri) : decodeURIComponent(rest);
  } catch {
    throw invalid('A file: uri has no host, and is percent-encoded. A plain path under --data-dir works too.');
  }
}
