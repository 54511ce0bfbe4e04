import type { Command } from '../../protocol/commands.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import { forward } from '../cluster/forward.js';
import { Attachment, homeOf } from '../cluster/homes.js';
import { RemoteDevice } from '../cluster/remote-device.js';
import { EagerEmitter } from '../emitter.js';
import { Handle } from '../handle.js';
import type { Target } from '../placement/placement.js';
import { blocking } from '../queues/blocking.js';
import { PrivateQueue, Queue, RemoteQueue, SharedQueue } from '../queues/queue.js';
import type { Context, Handlers } from './context.js';
import type { Given } from './given.js';
import { countOf, deliver } from './outputs.js';
import { checkEncoding } from './reads.js';
import { valueOf } from './tensors.js';

const untraceable = 'A function cannot use a queue. Do that before or after the call.';

export const queueHandlers: Handlers<'queue.create' | 'queue.enqueue' | 'queue.dequeue' | 'queue.close'> = {
  'queue.create': (command, context) =>
    labelled(`queue.create ${quote(command.name)}`, async () => {
      context.computeOutsideTraces(untraceable);
      context.names.checkFree(command.name, command.replace);
      context.names.bind(context.task, command.name, await create(command, context), command.replace);
      return () => ({});
    }),

  'queue.enqueue': (command, context) =>
    using(command, context, async (queue) => {
      const values = command.inputs.map((operand) => valueOf(context, operand, undefined));
      await blocking(context, () => queue.enqueue(context, values, command));
      return () => ({});
    }),

  'queue.dequeue': (command, context) =>
    using(command, context, async (queue) => {
      const { outputs, fetch, replace } = command;
      const { placement } = context.session;
      const target =
        context.target(command.device) ??
        queue.target ??
        (queue instanceof PrivateQueue ? undefined : placement.default);
      for (const name of Array.isArray(outputs) ? outputs : []) if (name) context.names.checkFree(name, replace);
      if (typeof fetch === 'string') checkEncoding(context, fetch);
      const values = await blocking(context, () => queue.dequeue(context, command));
      const count = countOf(outputs, values.length);
      if (count !== values.length) {
        throw invalid(`The element has ${values.length} tensors, but "outputs" has ${count}. It stays in the queue.`);
      }
      return deliver(command, await land(values, target, context), context);
    }),

  'queue.close': (command, context) =>
    using(command, context, async (queue) => {
      await context.catchUp();
      await queue.close(context);
      return () => ({});
    }),
};

function using<Result>(
  { type, queue }: { type: string; queue: string },
  context: Context,
  use: (queue: Queue) => Result,
): Result {
  return labelled(`${type} ${quote(queue)}`, () => {
    context.computeOutsideTraces(untraceable);
    return use(context.hold(context.names.get(queue, Queue)));
  });
}

async function create({ capacity, shared, device }: Command<'queue.create'>, context: Context): Promise<Queue> {
  const target = context.target(device);
  if (shared == null) {
    if (capacity == null) throw invalid('It needs a "capacity", or the "shared" name of a queue to attach to.');
    return new PrivateQueue(capacity, target);
  }
  const { queues } = context.session.tenant;
  const isHere = queues.find(shared) !== undefined;
  const home = await homeOf(context, { kind: 'queues', name: shared, device, mayCreate: capacity != null });
  if (home instanceof RemoteDevice) {
    await forward(context, home, { type: 'queue.create', fields: () => ({ name: '$queue', shared, capacity }) });
    return new RemoteQueue(new Attachment(home, 'queue', { type: 'queue.create', shared }), target);
  }
  if (!isHere) await context.catchUp();
  return new SharedQueue(queues.attach(shared, capacity), target);
}

/** Tensors of their own, on `target` or else where they are. No gradient flows from them to what was put in. */
export function land(
  values: readonly Given[],
  target: Target | undefined,
  context: Context,
): Handle[] | Promise<Handle[]> {
  const emitter = new EagerEmitter(context, { target, tapes: [] });
  return emitter.attempt(() =>
    values.map((value) => (target && value instanceof Handle ? emitter.copy(value) : emitter.fresh(value))),
  );
}
