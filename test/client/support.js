import { connect } from 'eagerd/client';

/** Runs a test in a session, and checks that it ends with nothing left. */
export function inScope(server, body, options) {
  return async (t) => {
    const session = await connect(server.url, options);
    t.teardown(() => session.close());
    await session.scope((scope) => body(t, scope, session).then(() => undefined));
    const { tensors, names } = await session.describe();
    t.strictSame({ tensors, names }, { tensors: 0, names: [] }, 'nothing leaks');
  };
}

export const items = (tensors) => Promise.all(tensors.map((tensor) => tensor.item()));
