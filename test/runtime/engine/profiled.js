import { op, put, read } from '../../support.js';

/** A session with clustering on, which can tell how its lists ran. */
export async function openProfiled(t, server, options) {
  const session = await server.session({ clustering: true, minimumClusterSize: 4, ...options });
  t.teardown(session.close);

  /** A list's reply, with its profile's counts and its clusters. */
  async function profiled(...commands) {
    await session.run({ type: 'profile.start' });
    const reply = await session.run(...commands);
    const [{ otherData, traceEvents }] = (await session.run({ type: 'profile.stop' })).results;
    const clusters = traceEvents.filter(({ cat }) => cat === 'cluster').map(({ args }) => args);
    return { ...reply, counts: otherData, clusters };
  }
  /** Repeats a list until a cluster runs in it, and gives nothing if none does. */
  async function untilClustered(...commands) {
    for (let round = 0; round < 30; round++) {
      const reply = await profiled(...commands);
      if (reply.error) throw new Error(reply.error.message);
      if (reply.clusters.length > 0) return reply;
    }
    return undefined;
  }
  return { ...session, profiled, untilClustered };
}

export const chain = (name, length, input = [1, 2]) => [
  put('$x', input, { replace: true }),
  Array.from({ length }, () => op(name, ['$x'], ['$x'], { replace: true })),
  read('$x'),
];
