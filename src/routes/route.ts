import type { FastifyReply, FastifyRequest } from 'fastify';
import type { z } from 'zod';
import type { Tenant } from '../runtime/tenant.js';

export interface Call {
  tenant: Tenant;
  request: FastifyRequest<{ Params: Record<string, string>; Body: Buffer | undefined }>;
  reply: FastifyReply;
}

/** A route as the server mounts it and as the OpenAPI document describes it. */
export interface Route {
  method: 'GET' | 'POST' | 'PUT' | 'DELETE';
  /** In Fastify's form, with `:name` for a parameter. */
  path: string;
  operationId: string;
  summary: string;
  query?: z.ZodObject;
  body?: z.ZodType;
  /** Media types besides JSON, for the body of a PUT or the reply to a GET. */
  binaryTypes?: readonly string[];
  replies: Readonly<Record<number, z.ZodType>>;
  /** Whether callers need no token. */
  open?: true;
  /** Returns the JSON reply, or nothing once it has sent another. */
  handle(call: Call): unknown;
}
