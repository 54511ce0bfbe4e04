import { results } from '../protocol/commands.js';
import { sessionDescription } from '../protocol/sessions.js';
import { commandsBody, commandsEnvelope, commandsReply, readBody, sessionBody, sessionOpBody } from './bodies.js';
import { execute, only, sessionOf } from './execute.js';
import type { Route } from './route.js';

export const sessionRoutes: Route[] = [
  {
    method: 'POST',
    path: '/v1/sessions',
    operationId: 'createSession',
    summary: 'Open a session',
    body: sessionBody,
    replies: { 201: sessionDescription },
    handle(call) {
      const session = call.tenant.openSession(readBody(call, sessionBody));
      call.request.log.info({ session: session.id }, 'session opened');
      call.reply.code(201).header('location', `/v1/sessions/${session.id}`);
      return session.describe();
    },
  },
  {
    method: 'GET',
    path: '/v1/sessions/:id',
    operationId: 'describeSession',
    summary: "Get a session's options, live names and bytes held",
    replies: { 200: sessionDescription },
    handle: (call) => sessionOf(call).describe(),
  },
  {
    method: 'DELETE',
    path: '/v1/sessions/:id',
    operationId: 'closeSession',
    summary: 'Close a session, and free all that it holds',
    replies: { 200: results.release },
    handle(call) {
      call.tenant.closeSession(sessionOf(call));
      return {};
    },
  },
  {
    method: 'POST',
    path: '/v1/sessions/:id/commands',
    operationId: 'runCommands',
    summary: 'Run a list of commands, up to its first failure',
    body: commandsBody,
    replies: { 200: commandsReply, 202: commandsReply },
    async handle(call) {
      const session = sessionOf(call);
      const { commands, timeoutMs } = readBody(call, commandsEnvelope);
      return { results: await execute(call, session, commands, { timeoutMs }) };
    },
  },
  {
    method: 'POST',
    path: '/v1/sessions/:id/ops',
    operationId: 'runSessionOp',
    summary: 'Run one operator, and keep its outputs',
    body: sessionOpBody,
    replies: { 200: results.op, 202: results.op },
    handle(call) {
      const session = sessionOf(call);
      const { timeoutMs, ...fields } = readBody(call, sessionOpBody);
      return only(execute(call, session, [{ type: 'op', ...fields }], { timeoutMs }));
    },
  },
];
