/** Finds the stream that a socket asks for. A name lasts as long as its session, since forgetting it could repeat a command. */
import { exhausted, invalid } from '../protocol/errors.js';
import { maximumStreamNames } from '../protocol/limits.js';
import { getOrInsert } from '../protocol/maps.js';
import type { StreamQuery } from '../protocol/streams.js';
import type { Session } from '../runtime/session.js';
import { ReplayBudget } from './replay-buffer.js';
import { Resumption } from './resumption.js';
import { Stream } from './stream.js';

const budgets = new WeakMap<Session['tenant'], ReplayBudget>();
const streams = new WeakMap<Session, Map<string, Stream>>();

export function streamOf(session: Session, { stream: name, ack, heartbeatMs }: StreamQuery): Stream {
  if (heartbeatMs !== undefined && ack === undefined) throw invalid('"heartbeatMs" needs ?stream=NAME&ack=0.');
  if (name === undefined) {
    if (ack !== undefined) throw invalid('"ack" needs a stream with a name: ?stream=NAME.');
    return new Stream(session);
  }
  const named = getOrInsert(streams, session, () => new Map());
  const known = named.get(name);
  if (!known && named.size >= maximumStreamNames) {
    throw exhausted(`A session may have ${maximumStreamNames} named streams. Use one of its names again.`);
  }
  const stream = known ?? new Stream(session, new Resumption(ack !== undefined, budgetOf(session)));
  if (ack !== undefined) stream.resumption!.acknowledge(ack);
  if (!known) session.whenClosed(() => stream.resumption!.close());
  named.set(name, stream);
  return stream;
}

function budgetOf({ tenant }: Session): ReplayBudget {
  return getOrInsert(budgets, tenant, () => new ReplayBudget(tenant.limits.replayBytes));
}
