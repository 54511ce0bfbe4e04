/** The files that callers may name, by `uri`. */
import type { Filesystem } from '../plugin/index.js';
import { EagerError, labelled, quote } from '../protocol/errors.js';
import { BlockCache, defaultCacheBytes } from './block-cache.js';
import { isListed, objectStores } from './buckets.js';
import { pieceBytes } from './checkpoints/checkpoint.js';
import { Folder } from './folder.js';
import type { Location } from './location.js';
import { ExternalData, readRange } from './model-files.js';
import { Mount, startFilesystem, type Log, type MountedFile } from './mount.js';
import { Place, type Mounts } from './place.js';
import { descend, parseUri, tidy, type Address } from './uris.js';

export interface FilesSetup {
  dataFolder?: Folder | undefined;
  /** The others, by scheme. */
  filesystems?: ReadonlyMap<string, Filesystem>;
  /** The canonical URIs of what callers may use in those. */
  buckets?: readonly string[] | 'any';
  cacheBytes?: number;
  /** The most that a read of a model, or of its external data, brings into memory at once. */
  maximumReadBytes: number;
  log: Log;
}

export class Files implements Mounts {
  readonly #mounts = new Map<string, Mount>();

  constructor(private readonly setup: FilesSetup) {
    const { dataFolder, filesystems = [], cacheBytes = defaultCacheBytes, log } = setup;
    const cache = cacheBytes > 0 ? new BlockCache(cacheBytes) : undefined;
    // The system has a cache of its own for local files.
    if (dataFolder) this.#mounts.set('file', new Mount('file', dataFolder, log));
    for (const [scheme, filesystem] of filesystems) this.#mounts.set(scheme, new Mount(scheme, filesystem, log, cache));
  }

  /** With the built-in object stores too. Starting one loads no SDK. */
  static async start(setup: FilesSetup): Promise<Files> {
    const filesystems = new Map(setup.filesystems);
    for (const [scheme, kind] of objectStores) filesystems.set(scheme, await startFilesystem(scheme, kind, setup.log));
    return new Files({ ...setup, filesystems });
  }

  locate(uri: string): Location {
    return labelled(`The uri ${quote(uri)}`, () => this.#place(uri));
  }

  read(uri: string): Promise<Uint8Array> {
    return labelled(`Reading ${quote(uri)}`, async () => {
      const address = parseUri(uri);
      const file = await this.mountFor(address).open(address.path);
      return readRange(file, 0, undefined, this.setup.maximumReadBytes).finally(file.close);
    });
  }

  /** The files that the model at `uri` refers to, which must be in that model's folder or below it. */
  beside(uri: string): ExternalData {
    return new ExternalData(uri, (way) => this.#openBeside(this.#place(uri), way), this.setup.maximumReadBytes);
  }

  readBeside(uri: string, way: string, offset: number, length: number | undefined): Promise<Uint8Array> {
    const { read, close } = this.beside(uri);
    return read(way, offset, length).finally(close);
  }

  /** Replaces the file atomically, and makes the folders that lead to it. `bytes` stay the caller's. */
  async write(uri: string, bytes: Uint8Array): Promise<void> {
    await labelled(`Writing ${quote(uri)}`, () => this.#place(uri)).write(copies(bytes), bytes.length);
  }

  isAllowed(address: Address): boolean {
    const { buckets = [] } = this.setup;
    const { scheme } = address;
    const isRemote = objectStores.has(scheme) || (scheme !== 'file' && this.#mounts.has(scheme));
    return !isRemote || buckets === 'any' || isListed(address, buckets);
  }

  mountFor(address: Address): Mount {
    const { scheme } = address;
    if (!this.isAllowed(address)) {
      throw new EagerError(
        'PERMISSION_DENIED',
        'It is outside the buckets that the server was given (--bucket, or the tokens file).',
      );
    }
    const mount = this.#mounts.get(scheme);
    if (mount) return mount;
    if (scheme === 'file') {
      throw new EagerError(
        'FAILED_PRECONDITION',
        'The server has no files, because it was started without --data-dir.',
      );
    }
    const known = [...this.#mounts.keys()].map((name) => `${name}:`).join(', ');
    throw new EagerError(
      'UNIMPLEMENTED',
      `The scheme ${quote(`${scheme}:`)} is not supported. The server has ${known}.`,
    );
  }

  #place(uri: string): Place {
    const address = parseUri(uri);
    this.mountFor(address);
    return new Place(this, address, uri.endsWith('/'));
  }

  async #openBeside(model: Place, way: string): Promise<MountedFile> {
    const noun = "the model's folder";
    const { scheme, path } = model.address;
    // On a disk a link can lead out too, which only a `Folder` sees.
    if (scheme === 'file')
      return new Mount(scheme, await this.setup.dataFolder!.around(path, noun), this.setup.log).open(tidy(way));
    const address = { scheme, path: descend(model.parent().address.path, way, noun) };
    return this.mountFor(address).open(address.path);
  }
}

export const standardError: Log = {
  info: () => undefined,
  error: (fields, message) => console.error(message, fields),
};

/** For a program that acts for its own user: any path, from the working folder, and any bucket. */
export function unconfinedFiles(filesystems?: FilesSetup['filesystems']): Promise<Files> {
  const dataFolder = new Folder('/', 'the filesystem', process.cwd());
  return Files.start({ dataFolder, filesystems, buckets: 'any', maximumReadBytes: 2 ** 31, log: standardError });
}

function* copies(bytes: Uint8Array): Generator<Uint8Array> {
  for (let start = 0; start < bytes.length; start += pieceBytes) {
    yield Buffer.from(bytes.subarray(start, start + pieceBytes));
  }
}
