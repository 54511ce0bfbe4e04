/** The chief's functions as another task has them: copies in memory, each checked with the chief before every use. */
import { setTimeout as sleep } from 'node:timers/promises';
import { EagerError } from '../../protocol/errors.js';
import { batchingHeader, settingsOf, type Batching } from '../../protocol/served.js';
import type { Cluster } from '../cluster/cluster.js';
import { errorIn, type Peer } from '../cluster/peer.js';
import { checkName, ServedFunctions, whyUnservable, type RegistrySetup } from './registry.js';

/** Only to give back the memory and the engine of a function that was deleted, and that nobody asks for any more. */
const sweepMilliseconds = 5000;

const pathOf = (name: string): string => `/v1/functions/${encodeURIComponent(name)}`;

export class MirroredFunctions extends ServedFunctions {
  override readonly isMirror = true;
  /** The chief's ETag for each copy. */
  readonly #tags = new Map<string, string>();
  /** For each name, the check that is under way, and the one that callers who came since will share. */
  readonly #checks = new Map<string, { current: Promise<void>; next?: Promise<void> }>();

  constructor(
    setup: RegistrySetup,
    private readonly cluster: Cluster,
  ) {
    super({ ...setup, files: undefined });
  }

  override start(): Promise<void> {
    void this.#sweep();
    return Promise.resolve();
  }

  /** Once it resolves, the copy is no older than this call. If the chief has no such function, its error is thrown. */
  override async lookFor(name: string): Promise<void> {
    if (whyUnservable(name)) return;
    const check = this.#checks.get(name);
    if (!check) return this.#check(name);
    return (check.next ??= check.current.then(
      () => this.#check(name),
      (error: unknown) => {
        // Finding a frozen chief a second time would double the wait.
        if (!(error instanceof EagerError && error.reason === 'TASK_UNAVAILABLE')) return this.#check(name);
        this.#checks.delete(name);
        throw error;
      },
    ));
  }

  override async publish(name: string, bytes: Uint8Array, batching: Batching | undefined): Promise<void> {
    checkName(name);
    const fields = Object.entries({ batching: batching && true, ...settingsOf(batching) });
    const query = fields.flatMap(([key, value]) => (value === undefined ? [] : `${key}=${value}`)).join('&');
    const { response, body } = await this.#chief.send({ method: 'PUT', path: `${pathOf(name)}?${query}`, body: bytes });
    if (response.statusCode !== 200) throw errorIn(body);
  }

  get #chief(): Peer {
    return this.cluster.peer(this.cluster.chief);
  }

  #check(name: string): Promise<void> {
    const current = this.#update(name).finally(() => {
      if (!this.#checks.get(name)!.next) this.#checks.delete(name);
    });
    this.#checks.set(name, { current });
    return current;
  }

  async #update(name: string): Promise<void> {
    const tag = this.#tags.get(name);
    const headers = tag === undefined ? {} : { 'if-none-match': tag };
    const { response, body } = await this.#chief.send({ method: 'GET', path: pathOf(name), headers });
    if (response.statusCode === 304) return;
    try {
      if (response.statusCode !== 200) throw errorIn(body);
      const batching = JSON.parse(response.headers[batchingHeader] as string) as Batching;
      this.serve(name, await this.load(name, body, batching));
      this.#tags.set(name, response.headers.etag!);
    } catch (error) {
      this.serve(name, undefined);
      this.#tags.delete(name);
      throw error;
    }
  }

  async #sweep(): Promise<void> {
    while (!this.closed) {
      await sleep(sweepMilliseconds, undefined, { ref: false });
      // Whoever next asks for the function hears of any failure.
      for (const { name } of this.list()) if (!this.#chief.failure) await this.lookFor(name).catch(() => {});
    }
  }
}
