/** With an `Idempotency-Key`, a POST runs once, and its retries get its reply. */
import { createHash } from 'node:crypto';
import { setImmediate as nextTurn } from 'node:timers/promises';
import type { FastifyReply, FastifyRequest, HookHandlerDoneFunction } from 'fastify';
import { EagerError, httpStatuses, invalid, quote } from '../protocol/errors.js';
import { jsonLengthHeader } from '../protocol/inference.js';
import { abandonedRequestMilliseconds, maximumKeyLength } from '../protocol/limits.js';
import { getOrInsert } from '../protocol/maps.js';
import { refusal } from '../runtime/draining.js';
import type { Tenant } from '../runtime/tenant.js';
import { IdempotencyKeys, type KeptReply, type KeyUse } from './idempotency-keys.js';
import type { Call, Route } from './route.js';

const keyHeader = 'idempotency-key';
export const replayedHeader = 'idempotent-replayed';

/** These belong to one exchange, and not to the reply. */
const notReplayed = /^(x-request-id|access-control-.*|connection|content-length)$/;
const refusals = new Set<number>([httpStatuses.RESOURCE_EXHAUSTED, httpStatuses.UNAVAILABLE, httpStatuses.CANCELLED]);
const hashedAtOnce = 2 ** 20;

/** A request that has not been answered, with all who wait for it. */
class Run {
  /** Whether anything may have taken effect. */
  hasBegun = false;
  onAbandoned: (() => void) | undefined;
  readonly #callers = new Set<() => void>();
  #grace: NodeJS.Timeout | undefined;

  /** Resolves when it is answered or this caller hangs up, to whether it was answered. */
  wait({ raw }: FastifyReply): Promise<boolean> {
    return new Promise((resolve) => {
      const answered = (): void => resolve(true);
      const hungUp = (): void => {
        resolve(false);
        if (!this.#callers.delete(answered) || this.#callers.size > 0) return;
        this.#grace = setTimeout(() => this.onAbandoned?.(), abandonedRequestMilliseconds).unref();
      };
      clearTimeout(this.#grace);
      this.#callers.add(answered);
      if (raw.destroyed) hungUp();
      else raw.once('close', hungUp);
    });
  }

  end(): void {
    clearTimeout(this.#grace);
    for (const answered of this.#callers) answered();
    this.#callers.clear();
  }
}

interface Hooks {
  preHandler?(request: Call['request'], reply: FastifyReply, done: HookHandlerDoneFunction): void;
  onSend?(
    request: Call['request'],
    reply: FastifyReply,
    body: unknown,
    done: (error: null, body: unknown) => void,
  ): void;
}

const keysByTenant = new WeakMap<Tenant, IdempotencyKeys<Run>>();
const firstRequests = new WeakMap<object, KeyUse<Run>>();
const onlyReplayed = new WeakSet<object>();

const keysOf = (tenant: Tenant) => getOrInsert(keysByTenant, tenant, () => new IdempotencyKeys<Run>(tenant.limits));

export function idempotencyHooks({ method, isPure }: Route): Hooks {
  if (method !== 'POST') return {};
  return {
    preHandler(request, reply, done) {
      if (request.headers[keyHeader] === undefined) done();
      else claim(request, reply, isPure ?? false).then((isFirst) => isFirst && request.admission!.inTurn(done), done);
    },
    onSend(request, reply, body, done) {
      const use = firstRequests.get(request);
      if (use && firstRequests.delete(request)) {
        const run = use.run!;
        const isForgotten = refusals.has(reply.statusCode) && (isPure || !run.hasBegun);
        keysOf(request.tenant).end(use, isForgotten ? undefined : keep(reply, body as KeptReply['body']));
        run.end();
      }
      done(null, body);
    },
  };
}

/** During a drain, a request with a known key may have the first one's reply, but must not run. Returns whether it has one. */
export function admitForReplay(request: FastifyRequest): boolean {
  const header = request.headers[keyHeader];
  if (request.method !== 'POST' || header === undefined) return false;
  if (!keysOf(request.tenant).find(parseKey(String(header)))) return false;
  onlyReplayed.add(request);
  return true;
}

/** From here on, even a 429 or a 503 is the request's outcome, which a retry must not run again. */
export function markBegun({ request }: Call): void {
  const run = firstRequests.get(request)?.run;
  if (run) run.hasBegun = true;
}

/** Calls `cancel` when the caller has hung up. With a key, that is once no retry has come to take its place. */
export function whenAbandoned({ request, reply: { raw } }: Call, cancel: () => void): void {
  const run = firstRequests.get(request)?.run;
  if (run) run.onAbandoned = cancel;
  else raw.once('close', () => raw.writableEnded || cancel());
}

/** Resolves to whether the request is to run. If not, it has been dealt with. */
async function claim(request: FastifyRequest, reply: FastifyReply, isPure: boolean): Promise<boolean> {
  const key = parseKey(String(request.headers[keyHeader]));
  const fingerprint = await fingerprintOf(request);
  const keys = keysOf(request.tenant);
  for (let use; (use = keys.find(key));) {
    if (use.fingerprint !== fingerprint) {
      const message = `The Idempotency-Key ${quote(key)} was used for another path or body. Give each request its own.`;
      throw new EagerError('INVALID_ARGUMENT', message, { reason: 'KEY_REUSED' });
    }
    if (use.run) {
      if (await use.run.wait(reply)) continue;
      return false;
    }
    const kept = keys.replyTo(use);
    if (!kept && isPure) break;
    if (!kept) {
      const message = `The request with the Idempotency-Key ${quote(key)} was carried out once, but its reply was not kept (--max-idempotency-bytes).`;
      throw new EagerError('DATA_LOSS', message, { reason: 'REPLY_LOST' });
    }
    void reply.code(kept.status).headers(kept.headers).header(replayedHeader, 'true').send(kept.body);
    return false;
  }
  if (onlyReplayed.has(request)) throw refusal;
  const run = new Run();
  firstRequests.set(request, keys.begin(key, fingerprint, run));
  void run.wait(reply);
  return true;
}

function keep(reply: FastifyReply, body: KeptReply['body']): KeptReply {
  const headers = Object.entries(reply.getHeaders()).filter(([name]) => !notReplayed.test(name));
  return { status: reply.statusCode, headers: Object.fromEntries(headers), body };
}

/** The IETF's draft has it as a quoted string, and most callers send it bare. */
function parseKey(header: string): string {
  const key = /^"((?:[^"\\]|\\["\\])*)"$/.exec(header)?.[1]?.replace(/\\(.)/g, '$1') ?? header;
  if (key.length <= maximumKeyLength && /^[ -~]+$/.test(key)) return key;
  throw invalid(`An Idempotency-Key has 1 to ${maximumKeyLength} printable ASCII characters, such as a UUID's.`);
}

async function fingerprintOf({ url, headers, body }: FastifyRequest): Promise<string> {
  const hash = createHash('sha256').update(JSON.stringify([url, headers[jsonLengthHeader]]));
  const bytes = (body as Buffer | undefined) ?? Buffer.alloc(0);
  for (let start = 0; start < bytes.length; start += hashedAtOnce) {
    if (start > 0) await nextTurn();
    hash.update(bytes.subarray(start, start + hashedAtOnce));
  }
  return hash.digest('base64');
}
