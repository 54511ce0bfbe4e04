/** Lets each tenant's requests and sockets in, up to its limits and in its turn. */
import type { Socket } from 'node:net';
import { Transform, type Readable } from 'node:stream';
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { largeBytes } from '../protocol/discard.js';
import type { EagerError } from '../protocol/errors.js';
import { isRecord } from '../protocol/validate.js';
import { crowded } from '../runtime/buffers.js';
import type { Tenant } from '../runtime/tenant.js';
import { requestEnded } from './execute.js';
import { Share, Shares } from './shares.js';
import { Ticket } from './ticket.js';

/** These, and a list that only cancels, are how a tenant is watched and how it ends a flood. */
const urgentRoutes = new Set(['GET /v1/task', 'GET /metrics', 'DELETE /v1/sessions/:id']);
const urgentCommands = new Set<unknown>(['executor.cancel', 'executor.clear']);
const commandsPath = '/v1/sessions/:id/commands';
const urgentBodyBytes = 1024;
/** A connection that takes nothing of a large reply for this long is closed. */
const stalledMilliseconds = 60_000;

type Done = (error?: Error) => void;

interface Gate {
  readonly share: Share;
  readonly open: { requests: number; sockets: number };
}

/** One request's way in. It counts until its reply has ended and it has had its turn, so hanging up gains nothing. */
export class Admission {
  readonly ticket: Ticket;
  /** Set when it is to be refused, unless its body turns out only to cancel. */
  #refusal: EagerError | undefined;
  #kind: keyof Gate['open'] | undefined;
  #isUrgent = false;
  #isWaiting = false;
  #isClosed = false;
  #isAnsweredHere = false;

  constructor(
    private readonly gate: Gate,
    private readonly request: FastifyRequest,
    private readonly reply: FastifyReply,
  ) {
    this.ticket = new Ticket(request.tenant.buffers);
  }

  get share(): Share {
    return this.gate.share;
  }

  /** Pipelined requests are taken one at a time, so that a connection has one unread reply at most. */
  arrive(done: Done): void {
    const { gate, request, reply } = this;
    gate.share.chargeRequest();
    const kind = request.ws ? 'sockets' : 'requests';
    const limit = request.tenant.limits[kind];
    if (gate.open[kind] >= limit) {
      return this.#refuse(crowded(`${limit} ${kind} are open, which is the limit (--max-${kind}).`), done);
    }
    gate.open[(this.#kind = kind)]++;
    const { socket } = request.raw;
    if (request.ws) socket.once('close', this.#close);
    else reply.raw.once('close', this.#close);
    if (!this.#isPipelined) return done();
    // Until a reply has the socket, it hears nothing of its closing.
    const line = lineOf(socket).add(this.#close);
    reply.raw.once('socket', () => line.delete(this.#close) && process.nextTick(done));
  }

  /** It is not called for a request that is passed on to another task. */
  expectBody(payload: Readable, done: (error: Error | null, payload?: Readable) => void): void {
    const { headers, tenant } = this.request;
    this.#isAnsweredHere = true;
    const refusal = this.#refusal ?? tenant.buffers.refusal();
    if (refusal) return this.#refuse(refusal, (error) => done(error ?? null));
    // A longer body is about to be refused for that.
    this.ticket.hold(Math.min(Number(headers['content-length'] ?? 0), tenant.limits.uploadBytes));
    done(null, 'transfer-encoding' in headers ? this.#counted(payload) : payload);
  }

  takeTurn(done: Done): void {
    const { request, ticket } = this;
    this.#isUrgent = mayCancel(request) && onlyCancels(request.body as Buffer);
    if (this.#isUrgent) return done();
    if (this.#refusal && this.#isPipelined) return done(this.#refusal);
    this.inTurn(() => {
      // Hanging up cancels a sessionless request, and never a session's commands.
      if (this.#isClosed && request.method === 'POST' && !request.url.startsWith('/v1/sessions/')) done(requestEnded);
      else done(this.#refusal ?? request.tenant.buffers.refusal(ticket.bytes));
    });
  }

  /** Only what is done in here is timed, so a hook that waits goes on through it. */
  inTurn(work: () => void): void {
    if (this.#isUrgent) return work();
    this.#isWaiting = true;
    this.share.enter(() => {
      this.#isWaiting = false;
      if (this.#isClosed) this.#close();
      work();
    });
  }

  send(payload: unknown): void {
    const { reply } = this;
    const isWhole = typeof payload === 'string' || payload instanceof Uint8Array;
    const length = isWhole ? payload.length : Number(reply.getHeader('content-length') ?? 0);
    if (length < largeBytes || !this.#isAnsweredHere) return;
    this.ticket.hold(this.ticket.bytes + length);
    reply.raw.setTimeout(stalledMilliseconds);
  }

  get #isPipelined(): boolean {
    return !this.request.ws && !this.reply.raw.socket && !this.#isClosed;
  }

  /** A refusal waits its turn too, or a caller that tries again at once would take the loop with refusals. */
  #refuse(refusal: EagerError, done: Done): void {
    this.#refusal = refusal;
    if (mayCancel(this.request)) done();
    // Node stops reading a connection only once answers to it pile up.
    else if (this.#isPipelined) done(refusal);
    else this.share.enter(() => done(refusal));
  }

  #counted(payload: Readable): Readable {
    const counter = new Transform({
      transform: (chunk: Buffer, _, next) => {
        try {
          this.ticket.grow(chunk.length);
        } catch (error) {
          return next(error as Error);
        }
        next(null, chunk);
      },
    });
    payload.on('error', (error) => counter.destroy(error));
    // What is left of a body that was refused is dropped, and the connection goes on.
    this.reply.raw.once('finish', () => payload.unpipe(counter).resume());
    return payload.pipe(counter.on('error', () => {}));
  }

  readonly #close = (): void => {
    this.#isClosed = true;
    if (this.#isWaiting || !this.#kind) return;
    this.gate.open[this.#kind]--;
    this.#kind = undefined;
    this.ticket.end();
  };
}

const lines = new WeakMap<Socket, Set<() => void>>();

function lineOf(socket: Socket): Set<() => void> {
  let line = lines.get(socket);
  if (!line) {
    lines.set(socket, (line = new Set()));
    socket.once('close', () => line!.forEach((close) => close()));
  }
  return line;
}

function hasShortBody({ headers }: FastifyRequest): boolean {
  return !('transfer-encoding' in headers) && Number(headers['content-length'] ?? 0) <= urgentBodyBytes;
}

function mayCancel(request: FastifyRequest): boolean {
  return request.routeOptions.url === commandsPath && hasShortBody(request);
}

function onlyCancels(body: Buffer | undefined): boolean {
  if (!body?.includes('executor.c')) return false;
  try {
    const { commands } = JSON.parse(String(body)) as { commands: unknown[] };
    return commands.every((command) => isRecord(command) && urgentCommands.has(command.type));
  } catch {
    return false;
  }
}

/** Call it after the checks of access have been added, and before forwarding is. */
export function mountAdmission(app: FastifyInstance, tenants: readonly Tenant[]): void {
  const shares = new Shares(tenants.length > 1);
  const gates = new Map<Tenant, Gate>();
  for (const tenant of tenants) {
    const share = new Share(shares);
    gates.set(tenant, { share, open: { requests: 0, sockets: 0 } });
    if (tenants.length > 1) tenant.pace = share.pace;
  }

  app.decorateRequest('admission');
  app.addHook('onRequest', (request, reply, done) => {
    const { tenant, method } = request;
    if (!tenant || (urgentRoutes.has(`${method} ${request.routeOptions.url}`) && hasShortBody(request))) return done();
    request.admission = new Admission(gates.get(tenant)!, request, reply);
    request.admission.arrive(done);
  });
  app.addHook('preParsing', ({ admission }, _, payload, done) =>
    admission ? admission.expectBody(payload, done) : done(null, payload),
  );
  app.addHook('preHandler', ({ admission }, _, done) => (admission ? admission.takeTurn(done) : done()));
  app.addHook('onSend', ({ admission }, _, payload, done) => {
    admission?.send(payload);
    done(null, payload);
  });
}
