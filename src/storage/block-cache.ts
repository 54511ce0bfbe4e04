/** Keeps the blocks of remote files that were read last, and turns many small reads into few large requests. */
import { LRUCache } from 'lru-cache';
import { discard } from '../protocol/discard.js';
import { getOrInsert } from '../protocol/maps.js';
import type { MountedFile } from './mount.js';

export const blockBytes = 2 ** 18;
export const defaultCacheBytes = 2 ** 27;

/** The most blocks in one request, and the most requests that one read has under way. */
const runBlocks = 16;
const concurrentRuns = 4;

/** A block counts as at least this, so that tiny files are bounded too, with their keys. */
const leastCharge = 2 ** 14;

interface Block {
  readonly name: string;
  readonly version: string;
  readonly bytes: Uint8Array;
}

/** One request. Its takers copy from it as it arrives, so none depends on a block staying in the cache. */
interface Run {
  readonly takers: ((bytes: Uint8Array, offset: number) => void)[];
  readonly done: Promise<void>;
}

interface Reader {
  readonly name: string;
  readonly version: string;
  readonly file: MountedFile;
  /** The blocks that it has fetched one after another, up to now. */
  streak: { start: number; end: number };
}

const keyOf = ({ name, version }: Reader, index: number): string => JSON.stringify([name, version, index]);

export class BlockCache {
  readonly #blocks: LRUCache<string, Block>;
  readonly #keysByName = new Map<string, Set<string>>();
  readonly #arriving = new Map<string, Run>();

  constructor(private readonly maximumBytes: number) {
    this.#blocks = new LRUCache({
      maxSize: maximumBytes,
      sizeCalculation: ({ bytes }) => Math.max(bytes.length, leastCharge),
      onInsert: ({ name }, key) => getOrInsert(this.#keysByName, name, () => new Set()).add(key),
      dispose: ({ name, bytes }, key) => {
        const keys = this.#keysByName.get(name)!;
        if (keys.delete(key) && keys.size === 0) this.#keysByName.delete(name);
        discard(bytes);
      },
    });
  }

  get heldBytes(): number {
    return this.#blocks.calculatedSize;
  }

  /** The same file, read through the cache. What is held of its other versions is dropped. */
  through(name: string, file: MountedFile): MountedFile {
    const version = `${file.size} ${file.signature}`;
    this.drop(name, version);
    const reader: Reader = { name, version, file, streak: { start: 0, end: 0 } };
    return { ...file, fill: (target, offset) => this.#fill(reader, target, offset) };
  }

  drop(name: string, keptVersion?: string): void {
    for (const key of this.#keysByName.get(name) ?? []) {
      if (this.#blocks.peek(key)?.version !== keptVersion) this.#blocks.delete(key);
    }
  }

  async #fill(reader: Reader, target: Uint8Array, offset: number): Promise<void> {
    if (target.length === 0) return;
    const take = (bytes: Uint8Array, start: number): void =>
      target.set(
        bytes.subarray(Math.max(offset - start, 0), offset + target.length - start),
        Math.max(start - offset, 0),
      );
    const end = Math.ceil((offset + target.length) / blockBytes);
    const runs = new Set<Run>();
    try {
      for (let index = Math.floor(offset / blockBytes); index < end; index++) {
        const key = keyOf(reader, index);
        const block = this.#blocks.get(key);
        if (block) {
          take(block.bytes, index * blockBytes);
          continue;
        }
        const run = this.#arriving.get(key) ?? this.#fetch(reader, index, end);
        if (runs.has(run)) continue;
        run.takers.push(take);
        runs.add(run);
        while (index + 1 < end && this.#arriving.get(keyOf(reader, index + 1)) === run) index++;
        if (runs.size < concurrentRuns) continue;
        const [oldest] = runs;
        await oldest!.done;
        runs.delete(oldest!);
      }
      await Promise.all([...runs].map(({ done }) => done));
    } finally {
      // Nothing may write to `target` once this has failed.
      await Promise.allSettled([...runs].map(({ done }) => done));
    }
  }

  /**
   * Asks for the missing blocks from `first` on. A reader that goes straight on gets as many again as it has had, so
   * that reading ahead at most doubles what is fetched.
   */
  #fetch(reader: Reader, first: number, wantedEnd: number): Run {
    const { name, version, file } = reader;
    const start = first === reader.streak.end ? reader.streak.start : first;
    const ahead = Math.min(first - start, Math.floor(this.maximumBytes / blockBytes / 4));
    const end = Math.min(Math.max(wantedEnd, first + ahead), first + runBlocks, Math.ceil(file.size / blockBytes));
    const keys: string[] = [];
    for (let index = first; index < end; index++) {
      const key = keyOf(reader, index);
      if (this.#blocks.has(key) || this.#arriving.has(key)) break;
      keys.push(key);
    }
    reader.streak = { start, end: first + keys.length };

    const offset = first * blockBytes;
    const bytes = Buffer.allocUnsafeSlow(Math.min(keys.length * blockBytes, file.size - offset));
    const arrive = async (): Promise<void> => {
      try {
        await file.fill(bytes, offset);
      } finally {
        for (const key of keys) this.#arriving.delete(key);
      }
      for (const take of run.takers) take(bytes, offset);
      for (const [index, key] of keys.entries()) {
        // A copy, since a view would keep the whole run in memory.
        const block = new Uint8Array(bytes.subarray(index * blockBytes, (index + 1) * blockBytes));
        this.#blocks.set(key, { name, version, bytes: block });
      }
      discard(bytes);
    };
    const run: Run = { takers: [], done: arrive() };
    // A failure is thrown in its turn, and until then must not count as unhandled.
    run.done.catch(() => {});
    for (const key of keys) this.#arriving.set(key, run);
    return run;
  }
}
