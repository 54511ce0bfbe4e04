/** The functions that a tenant serves, kept in step with the files of its data folder. */
import { posix } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import type { Logger } from 'pino';
import { EagerError, exhausted, invalid, publicError, quote, unknownName, within } from '../../protocol/errors.js';
import { maximumNameLength, type Limits } from '../../protocol/limits.js';
import { settingsOf, type Batching } from '../../protocol/served.js';
import { didYouMean } from '../../protocol/suggest.js';
import type { FunctionFiles } from '../../storage/function-files.js';
import type { GraphFunction } from '../functions/function.js';
import { isListName } from '../names.js';
import { encodeProto } from '../onnx/protos.js';
import { readModel } from '../onnx/read-model.js';
import type { Quota } from '../quota.js';
import type { Session } from '../session.js';
import { checkBatchable } from './rows.js';
import { runCommand } from './runner.js';
import { ServedFunction } from './served-function.js';
import { splitSettings, withSettings } from './stored-settings.js';

export interface RegistrySetup {
  files: FunctionFiles | undefined;
  openSession: (purpose: 'sessionless' | 'serving') => Session;
  limits: Limits;
  quota: Quota;
  log: Logger;
}

/** The files that a name was last loaded from, whether or not that worked. */
interface Source {
  readonly path: string;
  /** By path, for the model and for its external data. Each was taken before its file was read. */
  readonly stamps: Map<string, string>;
}

/** The folder is polled, because a network volume or a container's mount may send no events. */
const scanMilliseconds = 500;
/** Lengthens the pause for each file, so that a large folder is no burden on an idle server. */
const millisecondsPerFile = 20;

export class ServedFunctions {
  /** Whether they are another task's, so that `lookFor` must come before every use. */
  readonly isMirror: boolean = false;
  readonly #served = new Map<string, ServedFunction>();
  readonly #sources = new Map<string, Source>();
  /** For each name that is being changed, the last change in line. */
  readonly #changes = new Map<string, Promise<unknown>>();
  /** What is wrong with the folder or with a name's file, so that each trouble is logged once. */
  readonly #troubles = new Map<string | undefined, string>();
  protected closed = false;

  constructor(private readonly setup: RegistrySetup) {}

  /** Resolves once the files that are there now have been loaded, and goes on watching. */
  async start(): Promise<void> {
    if (!this.setup.files) return;
    await this.#scan(this.setup.files);
    void this.#watch(this.setup.files);
  }

  close(): void {
    this.closed = true;
    for (const served of this.#served.values()) served.drain();
  }

  list(): ServedFunction[] {
    return [...this.#served.keys()].sort().map((name) => this.#served.get(name)!);
  }

  find(name: string): ServedFunction | undefined {
    return this.#served.get(name);
  }

  get(name: string): ServedFunction {
    const served = this.find(name);
    if (served) return served;
    const detail = this.#troubles.get(name);
    const hint = detail ? ` Its file can't be loaded: ${detail}` : didYouMean(name, [...this.#served.keys()]);
    throw unknownName(name, `No function is served as ${quote(name)}.${hint}`);
  }

  /** Serves a file that has only just been dropped, without waiting for the next scan. */
  async lookFor(name: string): Promise<void> {
    const { files } = this.setup;
    if (!files || this.#served.has(name)) return;
    if ((await files.names()).includes(name)) await this.#refresh(files, name);
  }

  /** With `batching` left out, the model's own metadata decides. On failure nothing has changed. */
  put(name: string, bytes: Uint8Array, batching: Batching | undefined): Promise<ServedFunction> {
    return this.#inTurn(name, async () => {
      const { files } = this.setup;
      const served = await this.load(name, bytes, batching);
      try {
        if (files) {
          const path = await files.write(name, withSettings(served.onnx, served.batching));
          this.#sources.set(name, { path, stamps: new Map([[path, await files.stamp(path)]]) });
        }
      } catch (error) {
        served.retire();
        throw within('Storing it under --data-dir', error);
      }
      this.serve(name, served);
      return served;
    });
  }

  /** The same for a session, which may be on any task. */
  async publish(name: string, bytes: Uint8Array, batching: Batching | undefined): Promise<void> {
    await this.put(name, bytes, batching);
  }

  async delete(name: string): Promise<void> {
    await this.lookFor(name);
    await this.#inTurn(name, async () => {
      // It throws for an unknown name. A file that could not be loaded is not served, and may still be deleted.
      if (!this.#sources.has(name)) this.get(name);
      await this.setup.files?.remove(name).catch((error: unknown) => {
        throw within(`Removing ${quote(name)} from --data-dir`, error);
      });
      this.serve(name, undefined);
    });
  }

  protected serve(name: string, served: ServedFunction | undefined): void {
    const previous = this.#served.get(name);
    previous?.retire();
    this.setup.quota.add((served?.onnx.byteLength ?? 0) - (previous?.onnx.byteLength ?? 0));
    this.#troubles.delete(name);
    if (served) this.#served.set(name, served);
    else for (const map of [this.#served, this.#sources]) map.delete(name);
    if (served ?? previous) this.setup.log.info({ function: name }, served ? 'function served' : 'function removed');
  }

  #inTurn<Value>(name: string, change: () => Promise<Value>): Promise<Value> {
    const done = (this.#changes.get(name) ?? Promise.resolve()).then(change, change);
    const leave = (): unknown => this.#changes.get(name) === done && this.#changes.delete(name);
    this.#changes.set(name, done);
    void done.then(leave, leave);
    return done;
  }

  /** The trial is on an engine that serves no function, so a model that kills it disturbs none. */
  protected async load(name: string, bytes: Uint8Array, batching: Batching | undefined): Promise<ServedFunction> {
    checkName(name);
    // The chief's limits bound a mirror, whose own count may include what the chief has deleted.
    if (!this.isMirror) this.#checkRoom(name, bytes.byteLength);
    const session = this.setup.openSession('sessionless');
    try {
      await runCommand(session, { type: 'function.import', name, bytes: [0, bytes.byteLength] }, bytes);
      const callee = session.namespace.get(name) as GraphFunction;
      // It would keep the trial's session, and that session's engine, for as long as it is served.
      callee.onFreed = undefined;
      // The function's own copy of the bytes saves keeping a second.
      const { onnx, settings: stored } = splitSettings(callee.source ?? bytes);
      const settings = settingsOf(batching ?? stored);
      if (settings) checkBatchable(callee);
      return new ServedFunction(name, callee.claim(), onnx, settings, () => this.setup.openSession('serving'));
    } finally {
      session.close(new EagerError('CANCELLED', 'The function has been loaded.'));
    }
  }

  #checkRoom(name: string, byteLength: number): void {
    const { limits, quota } = this.setup;
    const previous = this.#served.get(name);
    if (!previous && this.#served.size >= limits.names) {
      throw exhausted(`${limits.names} functions are served, which is the limit (--max-names).`);
    }
    quota.check(byteLength - (previous?.onnx.byteLength ?? 0));
  }

  async #watch(files: FunctionFiles): Promise<void> {
    while (!this.closed) {
      await sleep(scanMilliseconds + millisecondsPerFile * this.#sources.size, undefined, { ref: false });
      await this.#scan(files);
    }
  }

  async #scan(files: FunctionFiles): Promise<void> {
    try {
      const names = new Set([...(await files.names()), ...this.#sources.keys(), ...this.#troubles.keys()]);
      for (const name of names) if (name !== undefined && !this.closed) await this.#refresh(files, name);
      this.#troubles.delete(undefined);
    } catch (error) {
      this.#report(undefined, error);
    }
  }

  /** A file that can't be loaded is reported, and what was served under its name goes on serving. */
  #refresh(files: FunctionFiles, name: string): Promise<void> {
    return this.#inTurn(name, async () => {
      const path = await files.locate(name);
      if (path === undefined) return this.serve(name, undefined);
      const last = this.#sources.get(name);
      if (last?.path === path && (await isUnchanged(files, last))) return;
      const source: Source = { path, stamps: new Map() };
      this.#sources.set(name, source);
      this.#troubles.delete(name);
      this.serve(name, await this.load(name, await readWhole(files, source), undefined));
    }).catch((error: unknown) => {
      // A passing shortage is worth another try, but a model that killed its engine would only kill the next.
      if (error instanceof EagerError && error.retryable && error.reason !== 'ENGINE_DIED') {
        this.#sources.get(name)?.stamps.clear();
      }
      this.#report(name, error);
    });
  }

  #report(name: string | undefined, error: unknown): void {
    const { log } = this.setup;
    if (this.closed) return;
    const { message } = publicError(error, (bug) => {
      if (!this.#troubles.has(name)) log.error({ err: bug }, 'loading failed unexpectedly');
    });
    if (this.#troubles.get(name) === message) return;
    this.#troubles.set(name, message);
    log.warn({ function: name, cause: message }, name === undefined ? 'data folder not read' : 'function not loaded');
  }
}

export function whyUnservable(name: string): string | undefined {
  if (isListName(name)) return 'A name that begins with $ ends with its list, so it cannot be served.';
  const isText = name.length > 0 && name.length <= maximumNameLength && !/\p{Cs}/u.test(name);
  return isText ? undefined : `A name is 1 to ${maximumNameLength} characters of Unicode text.`;
}

export function checkName(name: string): void {
  const problem = whyUnservable(name);
  if (problem) throw invalid(problem);
}

async function isUnchanged(files: FunctionFiles, { stamps }: Source): Promise<boolean> {
  for (const [path, stamp] of stamps) if ((await files.stamp(path)) !== stamp) return false;
  return stamps.size > 0;
}

/** Reads a model with its external data inside it, and notes each file that it needed. */
async function readWhole(files: FunctionFiles, { path, stamps }: Source): Promise<Uint8Array> {
  stamps.set(path, await files.stamp(path));
  const bytes = await files.read(path);
  const { proto } = await readModel(bytes, async (location, offset, length) => {
    const beside = posix.join(posix.dirname(path), location);
    if (!stamps.has(beside)) stamps.set(beside, await files.stamp(beside));
    return files.readBeside(path, location, offset, length);
  });
  return stamps.size > 1 ? encodeProto(proto) : bytes;
}
