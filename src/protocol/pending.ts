/** What can be said of a command's result before the command has been looked at. */
import { z } from 'zod';
import { results, type Command } from './commands.js';

const named = z.object({ name: z.string() });
export const pendingResult = z.union([named, z.object({ outputs: z.array(named.nullable()) }), results.release]).meta({
  id: 'PendingResult',
  description: 'That of a command which blocks, or waits behind one, on an asynchronous executor.',
});
export type PendingResult = z.infer<typeof pendingResult>;

/** Their results are empty, and yet a caller sends them to learn that something has happened. */
const confirming = new Set<Command['type']>(['sync', 'device.check', 'function.publish', 'checkpoint.save']);

// Commands whose results are alike share one schema: that of `put` is a handle, of `op` a list, and of `release` empty.
const makesOne = ({ type }: Command): boolean => results[type] === results.put || type === 'variable.create';

function outputsOf(command: Command): readonly (string | null)[] | undefined {
  const isListed = results[command.type] === results.op && 'outputs' in command && Array.isArray(command.outputs);
  return isListed ? (command.outputs as (string | null)[]) : undefined;
}

export function namesPromisedBy(command: Command): string[] {
  if (makesOne(command) || command.type === 'queue.create') return [(command as Command<'put'>).name];
  return outputsOf(command)?.filter((name) => name !== null) ?? [];
}

/** Its handles have nothing but their names. There is none for a command whose caller needs more. */
export function pendingResultOf(command: Command): PendingResult | undefined {
  if (confirming.has(command.type) || ('fetch' in command && command.fetch)) return undefined;
  if (results[command.type] === results.release) return {};
  if (makesOne(command)) return { name: namesPromisedBy(command)[0]! };
  const outputs = outputsOf(command);
  return outputs && { outputs: outputs.map((name) => (name === null ? null : { name })) };
}
