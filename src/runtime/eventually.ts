export type Eventually<Value> = Value | Promise<Value>;

/** Stays synchronous when it can: a warm op should not pay for promises. */
export function then<Value, Next>(
  value: Eventually<Value>,
  next: (value: Value) => Eventually<Next>,
): Eventually<Next> {
  return value instanceof Promise ? value.then(next) : next(value);
}
