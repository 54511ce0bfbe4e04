import { EagerError } from '../../protocol/errors.js';
import { executorOf } from '../turns.js';
import type { Handlers } from './context.js';

export const executorHandlers: Handlers<'sync' | 'executor.create' | 'executor.clear' | 'executor.cancel'> = {
  sync(_, { task, executor }) {
    task.waits = true;
    return () => {
      if (executor.halt) throw executor.halt;
      return {};
    };
  },

  'executor.create'(command, { session, shared, task }) {
    shared.names.bind(task, command.name, session.newExecutor(command), command.replace);
    return () => ({});
  },

  'executor.clear'(_, { executor }) {
    executor.halt = undefined;
    return () => ({});
  },

  'executor.cancel'(command, { session, executor, shared }) {
    const error = new EagerError('CANCELLED', 'The command was dropped by executor.cancel.');
    const line = session.turns.waitersFor(executorOf(command));
    for (const earlier of line.slice(0, line.indexOf(shared.list))) earlier.stop(error);
    executor.cancel(error);
    return () => ({});
  },
};
