/** Every command and its result. Types, validation and the OpenAPI document all come from here. */
import { z } from 'zod';
import { maximumOperands } from './limits.js';
import { dtype, encoding, error, handle, name, operand, size, tensorOutput } from './schemas.js';

export const commandId = z.union([z.number(), z.string().max(1024), z.bigint()]);
export type CommandId = z.infer<typeof commandId>;

export const inFlightLimit = z
  .int()
  .min(1)
  .max(1_000_000)
  .describe('How many unfinished commands the executor holds before it slows the caller.');

const device = z.string().max(256).nullish().describe('A full or partial device name, such as "CPU:0".');
const replace = z.boolean().nullish().describe('Binds the names even when they are in use.');
const fetch = z.union([z.boolean(), encoding]).nullish().describe('Waits, and returns the values with the handles.');

function command<Type extends string, Fields extends z.ZodRawShape>(type: Type, description: string, fields: Fields) {
  const id = type.replace(/(?:^|\.)(\w)/g, (_, letter: string) => letter.toUpperCase()) + 'Command';
  return z
    .strictObject({
      type: z.literal(type),
      ...fields,
      executor: name.nullish().describe("The executor to run on, by default the session's own."),
      id: commandId.nullish().describe('On the stream, asks for a reply that carries this id.'),
    })
    .meta({ id, description });
}

export const commands = {
  put: command('put', 'Keeps a tensor under a name.', {
    name,
    value: operand,
    dtype: dtype.nullish().describe('The dtype of a bare value.'),
    device,
    replace,
  }),
  op: command('op', 'Runs an ONNX operator.', {
    op: name,
    inputs: z.array(operand.nullable()).max(maximumOperands).nullish().describe('null skips an optional input.'),
    attrs: z.record(z.string(), z.unknown()).nullish().describe("The operator's attributes, by ONNX's names."),
    outputs: z
      .union([z.array(name.nullable()).min(1).max(maximumOperands), z.int().min(1).max(maximumOperands)])
      .nullish()
      .describe('Names, of which null skips an output, or a count.'),
    opset: z.int().min(1).nullish().describe('The opset that gives the operator its meaning. The default is 26.'),
    device,
    fetch,
    replace,
  }),
  read: command('read', "Waits for a tensor's values.", { name, encoding: encoding.nullish() }),
  describe: command('describe', 'Tells what and where a tensor is, without its values.', { name }),
  release: command('release', 'Frees names. Unknown ones are ignored.', { names: z.array(name) }),
  sync: command('sync', 'Waits for the executor, and reports the error that halted it.', {}),
  'executor.create': command('executor.create', 'Makes a queue of commands that runs beside the others.', {
    name,
    async: z.boolean().nullish(),
    inFlightLimit: inFlightLimit.nullish(),
    replace,
  }),
  'executor.clear': command('executor.clear', 'Lets a halted executor run again.', {}),
  'executor.cancel': command('executor.cancel', "Drops the executor's unfinished commands.", {}),
};

const empty = z.object({}).meta({ id: 'Empty' });

const description = handle
  .pick({ name: true, dtype: true, shape: true, device: true })
  .extend({
    backingDevice: z.string().describe('The device that holds the bytes.'),
    byteLength: size.optional(),
    state: z.enum(['pending', 'ready', 'failed']),
    error: error.optional().describe('Why it failed.'),
  })
  .meta({ id: 'Description' });

export const results = {
  put: handle,
  op: z.object({ outputs: z.array(handle.nullable()) }).meta({ id: 'Outputs' }),
  read: tensorOutput,
  describe: description,
  release: empty,
  sync: empty,
  'executor.create': empty,
  'executor.clear': empty,
  'executor.cancel': empty,
} satisfies Record<CommandType, z.ZodType>;

export type CommandType = keyof typeof commands;
export type Command<Type extends CommandType = CommandType> = z.infer<(typeof commands)[Type]>;
export type Result<Type extends CommandType = CommandType> = z.infer<(typeof results)[Type]>;

/** What the stream sends for one command. The failure of a command with no id says which command it was. */
export const streamReply = z.object({
  id: commandId.optional(),
  result: z.union(Object.values(results)).optional(),
  error: error.optional(),
  type: z.string().optional(),
  outputs: z.array(z.string()).optional().describe('The names that the command would have bound.'),
  names: z.array(z.string()).optional().describe('The names that a `release` would have freed.'),
});
export type StreamReply = z.infer<typeof streamReply>;
