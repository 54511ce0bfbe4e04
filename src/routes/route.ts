import type { FastifyReply, FastifyRequest } from 'fastify';
import type { z } from 'zod';
import type { SharedKind } from '../runtime/cluster/homes.js';
import type { Tenant } from '../runtime/tenant.js';
import type { Admission } from './admission.js';

declare module 'fastify' {
  interface FastifyContextConfig {
    takes?: Route['takes'];
    onChief?: Route['onChief'];
    onHomeOf?: Route['onHomeOf'];
    /** Whether people open it in a browser. */
    isPage?: boolean;
  }

  interface FastifyRequest {
    /** Whose token it came with. An open route has none. */
    tenant: Tenant;
    /** Whether it arrived after the server began to drain. */
    isLate: boolean;
    /** An open or urgent request has none. */
    admission: Admission | undefined;
  }
}

/** What a route may know of the server as a whole. */
export interface ServerState {
  readonly ready: boolean;
  readonly isStopping: boolean;
  /** What a tenant may see, or with none, what the holder of `--metrics-token` may. */
  metrics(reader: Tenant | undefined): Promise<string>;
}

export interface Call {
  server: ServerState;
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
  /** Set when the handler reads the body itself, whatever its Content-Type, and it may be as large as an upload. */
  takes?: 'bytes' | 'compressed bytes';
  /** Media types besides JSON, for the body of a PUT, the reply to a GET, or both of a POST. */
  binaryTypes?: readonly string[];
  /** A reply that is never JSON has no schema. */
  replies: Readonly<Record<number, z.ZodType | undefined>>;
  /** Whether a POST changes nothing, so that a retry whose reply was not kept may simply run again. */
  isPure?: true;
  /** Whether callers need no token. */
  open?: true;
  /** Whether the other tasks of a cluster pass it on to the chief. */
  onChief?: true;
  /** Set when it is passed on to whichever task has the shared object `:name`. */
  onHomeOf?: SharedKind;
  /** Whether it is called too often to be logged. */
  quiet?: true;
  /** Returns the JSON reply, or the bytes or stream of one whose type it has set. */
  handle(call: Call): unknown;
}
