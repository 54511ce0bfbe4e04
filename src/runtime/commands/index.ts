import type { Command, CommandType } from '../../protocol/commands.js';
import { assignmentHandlers } from './assignments.js';
import { callHandlers } from './call.js';
import { checkpointHandlers } from './checkpoints.js';
import type { Context, Handler, Handlers, Report } from './context.js';
import { deviceHandlers } from './devices.js';
import { executorHandlers } from './executors.js';
import { functionHandlers } from './functions.js';
import { lockHandlers } from './locks.js';
import { opHandlers } from './op.js';
import { optimizerHandlers } from './optimizers.js';
import { profileHandlers } from './profiles.js';
import { publishHandlers } from './publish.js';
import { queueHandlers } from './queues.js';
import { rendezvousHandlers } from './rendezvous.js';
import { tapeHandlers } from './tapes.js';
import { tensorHandlers } from './tensors.js';
import { traceHandlers } from './traces.js';
import { variableHandlers } from './variables.js';

const handlers: Handlers<CommandType> = {
  ...tensorHandlers,
  ...opHandlers,
  ...deviceHandlers,
  ...executorHandlers,
  ...profileHandlers,
  ...variableHandlers,
  ...assignmentHandlers,
  ...optimizerHandlers,
  ...tapeHandlers,
  ...traceHandlers,
  ...callHandlers,
  ...functionHandlers,
  ...publishHandlers,
  ...checkpointHandlers,
  ...lockHandlers,
  ...queueHandlers,
  ...rendezvousHandlers,
};

export function handle(command: Command, context: Context): Report | Promise<Report> {
  return (handlers[command.type] as Handler<CommandType>)(command, context);
}

/** These pass the queue, which is what they are there to change. */
export function actsOnArrival({ type }: Command): boolean {
  return type === 'executor.cancel' || type === 'executor.clear';
}

const meetings = new Set<CommandType>(['queue.enqueue', 'queue.dequeue', 'queue.close', 'send', 'recv']);

/** A command that may block, or end another's blocking, must wait for no names but its own, and hold up no others. */
export function standsAlone(command: Command): boolean {
  return meetings.has(command.type) || actsOnArrival(command);
}
