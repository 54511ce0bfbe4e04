import type { Command, CommandType } from '../../protocol/commands.js';
import { assignmentHandlers } from './assignments.js';
import { callHandlers } from './call.js';
import type { Context, Handler, Handlers, Report } from './context.js';
import { deviceHandlers } from './devices.js';
import { executorHandlers } from './executors.js';
import { functionHandlers } from './functions.js';
import { opHandlers } from './op.js';
import { optimizerHandlers } from './optimizers.js';
import { publishHandlers } from './publish.js';
import { tapeHandlers } from './tapes.js';
import { tensorHandlers } from './tensors.js';
import { traceHandlers } from './traces.js';
import { variableHandlers } from './variables.js';

const handlers: Handlers<CommandType> = {
  ...tensorHandlers,
  ...opHandlers,
  ...deviceHandlers,
  ...executorHandlers,
  ...variableHandlers,
  ...assignmentHandlers,
  ...optimizerHandlers,
  ...tapeHandlers,
  ...traceHandlers,
  ...callHandlers,
  ...functionHandlers,
  ...publishHandlers,
};

export function handle(command: Command, context: Context): Report | Promise<Report> {
  return (handlers[command.type] as Handler<CommandType>)(command, context);
}

/** These pass the queue, which is what they are there to change. */
export function actsOnArrival({ type }: Command): boolean {
  return type === 'executor.cancel' || type === 'executor.clear';
}
