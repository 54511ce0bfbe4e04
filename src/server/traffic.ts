/** The requests and streams that are open, and a tally of those that have ended. */
import type { FastifyReply, FastifyRequest, onRequestHookHandler } from 'fastify';
import { httpStatuses } from '../protocol/errors.js';
import type { Tenant } from '../runtime/tenant.js';

/** In seconds. */
export const durationBounds = [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 15, 60, Infinity];

export class RouteTally {
  readonly statuses = new Map<number, number>();
  /** For each of `durationBounds`, the requests for which it is the least that holds. */
  readonly durations = durationBounds.map(() => 0);
  seconds = 0;

  constructor(
    readonly method: string,
    readonly route: string,
  ) {}

  count(status: number, seconds: number): void {
    this.statuses.set(status, (this.statuses.get(status) ?? 0) + 1);
    this.durations[durationBounds.findIndex((bound) => seconds <= bound)]!++;
    this.seconds += seconds;
  }
}

export class Traffic {
  readonly open = new Set<FastifyRequest>();
  /** By tenant, which a request with no valid token lacks, and then by the object that Fastify keeps for the route. */
  readonly #tallies = new Map<Tenant | undefined, Map<object, RouteTally>>();

  /** Fastify's `onResponse` would miss a caller that hangs up. */
  readonly watch: onRequestHookHandler = (request, reply, done) => {
    const start = performance.now();
    // A pipelined request has no socket until its turn, and is not told if that never comes.
    const connection = reply.raw.socket ? undefined : request.raw.socket;
    const end = (): void => {
      connection?.off('close', end);
      if (this.open.delete(request)) this.#count(request, reply, (performance.now() - start) / 1000);
    };
    this.open.add(request);
    reply.raw.on('close', end);
    connection?.setMaxListeners(0).on('close', end);
    done();
  };

  talliesOf(tenant: Tenant | undefined): RouteTally[] {
    return [...(this.#tallies.get(tenant)?.values() ?? [])];
  }

  #count(request: FastifyRequest, { raw: response }: FastifyReply, seconds: number): void {
    // A stream that was opened lasts as long as its caller likes.
    if (request.ws && !response.headersSent) return;
    const { config, url } = request.routeOptions;
    let routes = this.#tallies.get(request.tenant);
    if (!routes) this.#tallies.set(request.tenant, (routes = new Map<object, RouteTally>()));
    let tally = routes.get(config);
    if (!tally) routes.set(config, (tally = url ? new RouteTally(request.method, url) : new RouteTally('any', 'none')));
    tally.count(response.headersSent ? response.statusCode : httpStatuses.CANCELLED, seconds);
  }
}
