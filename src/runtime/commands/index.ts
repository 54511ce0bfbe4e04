import type { Command, CommandType, Result } from '../../protocol/commands.js';
import type { Context, Handler, Handlers } from './context.js';
import { executorHandlers } from './executors.js';
import { opHandlers } from './op.js';
import { tensorHandlers } from './tensors.js';

const handlers: Handlers<CommandType> = { ...tensorHandlers, ...opHandlers, ...executorHandlers };

export function handle(command: Command, context: Context): () => Result {
  return (handlers[command.type] as Handler<CommandType>)(command, context);
}

/** These pass the queue, which is what they are there to change. */
export function actsOnArrival({ type }: Command): boolean {
  return type === 'executor.cancel' || type === 'executor.clear';
}
