import { EagerError, invalid } from '../protocol/errors.js';
import { heartbeatMilliseconds } from '../protocol/limits.js';
import type { ProfileResult } from '../protocol/profile.js';
import type { SessionDescription, SessionOptions } from '../protocol/sessions.js';
import { Channel, type ChannelOptions } from './channel.js';
import { Connection } from './connection.js';
import { apart } from './receipts.js';
import { call } from './rest.js';
import { Scope } from './scope.js';

export interface ConnectOptions extends SessionOptions {
  token?: string | undefined;
  /** How long it tries to reach the server again before every call fails. By default 30 seconds, and 0 never retries. */
  reconnectMs?: number | undefined;
  /** How often the server shows that it is there. Three silent periods count as a cut. By default 5 seconds. */
  heartbeatMs?: number | undefined;
  /** How many bytes of commands may wait for a connection before every call fails. By default 2 GiB. */
  backlogBytes?: number | undefined;
}

export interface DeviceOptions {
  /** `parallel`, `logging`, or a kind that one of the server's plugins adds. */
  kind: string;
  /** The devices beneath it. */
  devices: readonly string[];
}

/** Opens a session and its stream. */
export async function connect(
  url: string | URL = 'http://127.0.0.1:8080',
  options: ConnectOptions = {},
): Promise<Session> {
  const { least, usual, most } = heartbeatMilliseconds;
  const { token, reconnectMs = 30_000, heartbeatMs = usual, backlogBytes = 2 ** 31, ...sessionOptions } = options;
  const reach: ChannelOptions = { token: cleanToken(token), reconnectMs, heartbeatMs, backlogBytes };
  for (const name of ['reconnectMs', 'backlogBytes'] as const) {
    if (typeof reach[name] !== 'number' || !(reach[name] >= 0)) throw invalid(`${name} must be a number, 0 or more.`);
  }
  if (!Number.isInteger(heartbeatMs) || heartbeatMs < least || heartbeatMs > most) {
    throw invalid(`heartbeatMs must be a whole number from ${least} to ${most}.`);
  }
  const sessions = `${String(url).replace(/^ws/, 'http').replace(/\/+$/, '')}/v1/sessions`;
  const { id } = await call<SessionDescription>('POST', sessions, reach, sessionOptions);
  const address = `${sessions}/${id}`;
  // A server that has been given up on is not waited for a second time.
  const once = { ...reach, reconnectMs: 0 };
  try {
    const connection = new Connection(await Channel.open(address, reach));
    return new Session(id, connection, (method) => call(method, address, connection.isClosed ? once : reach));
  } catch (error) {
    await call('DELETE', address, once).catch(() => undefined);
    throw error;
  }
}

/** One that was read from a file ends in a newline. `fetch` would quote a malformed one in its error. */
function cleanToken(token: string | undefined): string | undefined {
  const trimmed = token?.trim() || undefined;
  if (trimmed === undefined || /^[!-~]+$/.test(trimmed)) return trimmed;
  throw invalid('The token must be printable ASCII characters, with no spaces.');
}

/** The outermost scope: its tensors live until they are released, or until it is closed. */
export class Session extends Scope {
  readonly #connection: Connection;
  readonly #call: <Reply>(method: string) => Promise<Reply>;

  /** @internal */
  constructor(
    readonly id: string,
    connection: Connection,
    callSession: <Reply>(method: string) => Promise<Reply>,
  ) {
    super(connection);
    this.#connection = connection;
    this.#call = callSession;
  }

  /** Makes a custom device, which lasts as long as the session, and gives its name back. */
  async createDevice(name: string, { kind, devices }: DeviceOptions): Promise<string> {
    await this.#connection.request({ type: 'device.create', name, kind, devices: [...devices] }, apart());
    return name;
  }

  /** Waits for everything sent so far, and throws the first failure that no read has thrown. */
  async sync(): Promise<void> {
    await this.#connection.request({ type: 'sync' }, apart());
    const failure = this.#connection.takeUnreported();
    if (failure) throw failure;
  }

  /** Lets an asynchronous session run again after a failure. */
  async clear(): Promise<void> {
    await this.#connection.request({ type: 'executor.clear' }, apart());
    this.#connection.takeUnreported();
  }

  /** Drops the work that has not finished, and the calls that are waiting on a queue or for a `send`. */
  async cancel(): Promise<void> {
    for (const call of this.#connection.blockingCalls)
      call.abort(new EagerError('CANCELLED', 'The call was dropped by session.cancel().'));
    // Commands that are held wait for the work that is running, so that has to be cancelled first.
    if (this.#connection.isHolding) await this.#connection.requestAhead([{ type: 'executor.cancel' }]);
    await this.#connection.request({ type: 'executor.cancel' }, apart());
  }

  /** Records what the session does until `work` has finished. Saved as JSON, the result opens in Perfetto. */
  async profile(work: () => unknown, { maximumEvents }: { maximumEvents?: number } = {}): Promise<ProfileResult> {
    await this.#connection.request({ type: 'profile.start', maximumEvents }, apart());
    const stop = () => this.#connection.request({ type: 'profile.stop' }, apart());
    try {
      await work();
    } catch (error) {
      await stop().catch(() => undefined);
      throw error;
    }
    return stop();
  }

  /** What the session holds once everything sent so far has run. */
  async describe(): Promise<SessionDescription> {
    // The second wait is for the releases that replies bring on: of receipts, and those that a failure aborted.
    for (let wait = 0; wait < 2; wait++)
      await this.#connection.request({ type: 'sync' }, apart()).catch(() => undefined);
    return this.#call('GET');
  }

  async close(): Promise<void> {
    const deleted = this.#call('DELETE');
    this.#connection.close(new EagerError('CANCELLED', 'The session was closed.', { reason: 'SESSION_CLOSED' }));
    await deleted.catch((error: EagerError) => {
      if (error.code !== 'NOT_FOUND') throw error;
    });
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
