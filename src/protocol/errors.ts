/** The canonical gRPC status names, each with its usual HTTP status. */
export const httpStatuses = {
  CANCELLED: 499,
  INVALID_ARGUMENT: 400,
  DEADLINE_EXCEEDED: 504,
  NOT_FOUND: 404,
  ALREADY_EXISTS: 409,
  PERMISSION_DENIED: 403,
  RESOURCE_EXHAUSTED: 429,
  FAILED_PRECONDITION: 400,
  ABORTED: 409,
  OUT_OF_RANGE: 400,
  UNIMPLEMENTED: 501,
  INTERNAL: 500,
  UNAVAILABLE: 503,
  DATA_LOSS: 500,
  UNAUTHENTICATED: 401,
} as const;

export type ErrorCode = keyof typeof httpStatuses;

/** Stable words for a program to branch on. */
export const reasons = [
  'NAME_UNKNOWN',
  'NAME_IN_USE',
  'OPERATOR_UNKNOWN',
  'KERNEL_MISSING',
  'DEVICE_UNKNOWN',
  'GRADIENT_MISSING',
  'LIMIT_EXCEEDED',
  'SESSION_UNKNOWN',
  'SESSION_CLOSED',
  'SESSION_EXPIRED',
  'SERVER_RESTARTED',
  'DRAINING',
  'ENGINE_DIED',
  'PLUGIN_FAILED',
  'TASK_UNAVAILABLE',
  'QUEUE_CLOSED',
  'REPLY_LOST',
  'KEY_REUSED',
] as const;

export type Reason = (typeof reasons)[number];

export interface ErrorBody {
  code: ErrorCode;
  message: string;
  retryable: boolean;
  reason?: Reason | undefined;
  /** The name that was unknown or in use. */
  name?: string | undefined;
  index?: number | undefined;
  cause?: ErrorBody | undefined;
}

export interface ErrorDetails {
  reason?: Reason | undefined;
  retryable?: boolean;
  subject?: string | undefined;
  cause?: EagerError | undefined;
}

/** An error that a caller may see. Its message holds nothing private to the server. */
export class EagerError extends Error {
  override readonly name = 'EagerError';
  override readonly cause: EagerError | undefined;
  readonly code: ErrorCode;
  readonly reason: Reason | undefined;
  /** Whether the same request, sent again unchanged, may succeed. */
  readonly retryable: boolean;
  /** The name that was unknown or in use. */
  readonly subject: string | undefined;

  constructor(code: ErrorCode, message: string, details: ErrorDetails = {}) {
    super(message);
    this.code = code;
    this.reason = details.reason;
    this.retryable = details.retryable ?? code === 'UNAVAILABLE';
    this.subject = details.subject;
    this.cause = details.cause;
  }

  static fromBody({ code, message, reason, retryable, name, cause }: ErrorBody): EagerError {
    return new EagerError(code, message, {
      reason,
      retryable,
      subject: name,
      cause: cause && EagerError.fromBody(cause),
    });
  }

  /** Whether it is of a command that was dropped, rather than one that failed. */
  get isDropped(): boolean {
    return this.code === 'ABORTED' || this.code === 'CANCELLED';
  }

  /** The same error, told as part of something larger, unless it already is. */
  within(context: string): EagerError {
    if (this.message.startsWith(`${context}: `)) return this;
    return new EagerError(this.code, `${context}: ${this.message}`, this);
  }

  toBody(index?: number): ErrorBody {
    const { code, message, retryable, reason, subject, cause } = this;
    return { code, message, retryable, reason, name: subject, index, cause: cause?.toBody() };
  }
}

export function invalid(message: string): EagerError {
  return new EagerError('INVALID_ARGUMENT', message);
}

export function exhausted(message: string): EagerError {
  return new EagerError('RESOURCE_EXHAUSTED', message, { reason: 'LIMIT_EXCEEDED' });
}

export function unknownName(name: string, message: string): EagerError {
  return new EagerError('NOT_FOUND', message, { reason: 'NAME_UNKNOWN', subject: name });
}

export function corrupt(message: string): EagerError {
  return new EagerError('DATA_LOSS', message);
}

/** Says where an error arose. A bug passes through as it is. */
export function within(context: string, error: unknown): unknown {
  return error instanceof EagerError ? error.within(context) : error;
}

/** Does the same for whatever `action` throws or rejects with, and adds no wait to one that has none. */
export function labelled<Result>(context: string, action: () => Result): Result {
  const rethrow = (error: unknown): never => {
    throw within(context, error);
  };
  try {
    const result = action();
    return result instanceof Promise ? (result.catch(rethrow) as Result) : result;
  } catch (error) {
    return rethrow(error);
  }
}

/** Hides a bug's details from the caller, once `report` has been given them. */
export function publicError(error: unknown, report: (bug: unknown) => void): EagerError {
  if (error instanceof EagerError) return error;
  report(error);
  return new EagerError('INTERNAL', 'The server failed unexpectedly. Its log has the details.');
}

/** A caller's value as it may stand in a message: escaped, and short however large it is. A path keeps its end. */
export function quote(value: unknown): string {
  if (typeof value === 'string')
    return JSON.stringify(value.length > 256 ? `${value.slice(0, 128)}…${value.slice(-128)}` : value);
  if (Array.isArray(value)) return 'a list';
  if (typeof value === 'object' && value !== null) return 'an object';
  return String(value).slice(0, 80);
}
