/** Passes a request on to the task that has what it is about. It is sent once, and no body is ever held whole. */
import type { ClientRequest, IncomingHttpHeaders, IncomingMessage } from 'node:http';
import type { Socket } from 'node:net';
import { PassThrough } from 'node:stream';
import type { FastifyInstance, FastifyReply, FastifyRequest } from 'fastify';
import { originOf, taskHeader } from '../protocol/cluster.js';
import { EagerError, quote } from '../protocol/errors.js';
import { search } from '../runtime/cluster/homes.js';
import { unavailable, type Peer } from '../runtime/cluster/peer.js';
import { requestEnded } from './execute.js';
import type { Call } from './route.js';
import { Tunnel } from './tunnel.js';

/** The caller's Host, Origin and token have been checked here, and the tenant's own credentials go in their place. */
const passedOn =
  /^(accept(-encoding)?|content-(type|length|encoding)|transfer-encoding|if-none-match|idempotency-key)$/;
const passedOnUpgrading = /^(upgrade|connection|sec-websocket-(key|version|protocol))$/;
const passedBack = /^(?!(connection|keep-alive|transfer-encoding)$)/;

const pick = (headers: IncomingHttpHeaders, names: RegExp): IncomingHttpHeaders =>
  Object.fromEntries(Object.entries(headers).filter(([name]) => names.test(name)));

/** Call it after the checks of access have been added, and before the routes are. */
export function mountForwarding(app: FastifyInstance): void {
  const tunnels = new Set<Tunnel>();
  /** What a caller sent after its request for an upgrade, without waiting for the answer. */
  const earlyBytes = new WeakMap<IncomingMessage, Buffer>();
  app.server.prependListener('upgrade', (request, _, head) => earlyBytes.set(request, head));

  async function forward(peer: Peer, request: FastifyRequest, reply: FastifyReply): Promise<void> {
    await peer.reach();
    const { signal } = peer;
    const explain = (error: unknown): EagerError =>
      signal.aborted ? (signal.reason as EagerError) : error instanceof EagerError ? error : peer.interrupted(error);
    const headers = { ...pick(request.headers, request.ws ? passedOnUpgrading : passedOn), 'x-request-id': request.id };
    const sent = peer.open({ method: request.method, path: request.url, headers });
    const { response, socket } = await exchange(request, reply, sent).catch((error: unknown) => {
      throw explain(error);
    });

    if (socket) {
      reply.hijack();
      const caller = request.raw.socket;
      socket.write(earlyBytes.get(request.raw)!);
      const tunnel = new Tunnel(caller, socket, response, signal, explain);
      tunnels.add(tunnel);
      void tunnel.ended.then(() => tunnels.delete(tunnel));
      return request.log.info({ task: peer.name }, 'stream forwarded');
    }
    if (request.ws) reply.header('connection', 'close');
    const body = new PassThrough().on('close', () => response.destroy());
    response.on('error', (error) => body.destroy(explain(error))).pipe(body);
    void reply.code(response.statusCode!).headers(pick(response.headers, passedBack)).send(body);
  }

  app.addHook('onRequest', (request, reply, done) => {
    const peer = destinationOf(request as Call['request']);
    if (peer) forward(peer, request, reply).catch(done);
    else done();
  });
  app.addHook('onRequest', (request, reply, done) => {
    const { onHomeOf: kind } = request.routeOptions.config;
    const { name } = request.params as { name: string };
    if (!kind || taskHeader in request.headers || request.tenant[kind].find(name)) return done();
    search(request.tenant.cluster, kind, name)
      .then(({ peer, doubt }) => (peer ? forward(peer, request, reply) : done(doubt)))
      .catch(done);
  });
  app.addHook('preClose', (done) => {
    for (const tunnel of tunnels) tunnel.destroy();
    done();
  });
}

/** The request only chooses among the tasks that the operator has listed. */
function destinationOf({ routeOptions, params, headers, tenant }: Call['request']): Peer | undefined {
  const { url, config } = routeOptions;
  if (!config.onChief && !url?.startsWith('/v1/sessions/:id')) return undefined;
  const { cluster } = tenant;
  const task = config.onChief ? cluster.chief : originOf(params.id!)?.task;
  if (!task || task === cluster.name) return undefined;
  if (taskHeader in headers) {
    if (!config.onChief) return undefined;
    const message = `The task ${quote(headers[taskHeader])} takes ${cluster.name} for the chief, which takes ${task} for it. Give every task the same cluster.`;
    throw new EagerError('FAILED_PRECONDITION', message);
  }
  const peer = cluster.find(task);
  if (!peer) throw unavailable(task, 'this session was opened there, and it is not in the cluster now', false);
  return peer;
}

/** Resolves when the answer begins, with the socket if it is an upgrade. */
function exchange(
  { raw: received, ws: isUpgrade }: FastifyRequest,
  { raw: answer }: FastifyReply,
  sent: ClientRequest,
): Promise<{ response: IncomingMessage; socket?: Socket }> {
  /** A request that had arrived whole is delivered whole, since hanging up cancels no session's commands. */
  const letGo = (): void => {
    received.unpipe(sent);
    const drop = (): unknown => sent.destroy(requestEnded);
    if (!received.complete || sent.writableFinished) drop();
    else if (sent.writableEnded) sent.once('finish', drop);
    else sent.end(received.read() ?? undefined, drop);
    // The rest of a body that was refused early must be read for the caller to be sure of hearing why.
    received.resume();
  };
  return new Promise((resolve, reject) => {
    sent.on('error', reject).once('response', (response) => resolve({ response }));
    sent.once('upgrade', (response, socket, head) => {
      // The tunnel hears of a failure from `close`.
      socket.on('error', () => {}).unshift(head);
      resolve({ response, socket });
    });
    if (isUpgrade) sent.end();
    else if (received.destroyed) letGo();
    else {
      received.pipe(sent);
      answer.once('close', letGo);
    }
  });
}
