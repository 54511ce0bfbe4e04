/** Every command and its result. Types, validation and the OpenAPI document all come from here. */
import { z } from 'zod';
import {
  defaultBlockingMilliseconds,
  defaultProfileEvents,
  maximumCustomDevices,
  maximumOperands,
  maximumProfileEvents,
  maximumQueueCapacity,
  maximumTimerMilliseconds,
} from './limits.js';
import { profile } from './profile.js';
import {
  byteRange,
  bytesOutput,
  dimensions,
  port,
  dtype,
  encoding,
  error,
  handle,
  keyedBy,
  name,
  operand,
  size,
  tensorOutput,
  variableShape,
} from './schemas.js';
import { batching } from './served.js';

export const commandId = z.union([z.number(), z.string().max(1024), z.bigint()]);

export const seq = z.int().min(0);

export const inFlightLimit = z
  .int()
  .min(1)
  .max(1_000_000)
  .describe('How many unfinished commands the executor holds before it slows the caller.');

const deviceName = z.string().max(256).describe('A full or partial device name, such as "CPU:0".');
const device = deviceName.nullish();
const replace = z.boolean().nullish().describe('Binds the names even when they are in use.');
const fetch = z.union([z.boolean(), encoding]).nullish().describe('Waits, and returns the values with the handles.');
const names = z.array(name).max(maximumOperands);
const operands = z.array(operand.nullable()).max(maximumOperands);
const uri = z.string().min(1).max(4096);
const prefix = z.string().max(128).nullish();
const fraction = z.number().nonnegative().lt(1);
const outputs = z
  .union([z.array(name.nullable()).min(1).max(maximumOperands), z.int().min(1).max(maximumOperands)])
  .nullish()
  .describe('Names, of which null skips an output, or a count.');

const timeoutMs = z
  .number()
  .nonnegative()
  .max(maximumTimerMilliseconds)
  .nullish()
  .describe(`How long it may block, by default ${defaultBlockingMilliseconds}.`);
const front = z
  .boolean()
  .nullish()
  .describe('Gives back what was taken: it goes first, even in a queue that is full or closed.');
const landing = device.describe('Where the tensors go.');
const rendezvous = {
  key: name,
  sendDevice: deviceName.describe('Its task keeps the tensor until it is received.'),
  recvDevice: deviceName,
  incarnation: z.string().max(256).nullish().describe('What the incarnation of `sendDevice` must be.'),
};

/** A model chooses its own names, which may be longer than a session's. */
const valueName = z.string().min(1).max(4096);
const valueNames = z.array(valueName).max(maximumOperands);

function command<Type extends string, Fields extends z.ZodRawShape>(type: Type, description: string, fields: Fields) {
  const id = type.replace(/(?:^|\.)(\w)/g, (_, letter: string) => letter.toUpperCase()) + 'Command';
  return z
    .strictObject({
      type: z.literal(type),
      ...fields,
      executor: name.nullish().describe("The executor to run on, by default the session's own."),
      id: commandId.nullish().describe('On the stream, asks for a reply that carries this id.'),
      seq: seq.nullish().describe('On a named stream, it runs only if this is above the last that was accepted.'),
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
    inputs: operands.nullish().describe('null skips an optional input.'),
    attrs: keyedBy(z.string(), z.unknown()).nullish().describe("The operator's attributes, by ONNX's names."),
    outputs,
    opset: z.int().min(1).nullish().describe('The opset that gives the operator its meaning. The default is 26.'),
    randomKey: operand
      .nullish()
      .describe("A uint64 scalar that its random numbers follow from, in place of the session's next."),
    device,
    fetch,
    replace,
    release: names.nullish().describe('Frees these names, as a `release` straight after it would, at less cost.'),
  }),
  read: command('read', "Waits for a tensor's values.", { name, encoding: encoding.nullish() }),
  describe: command('describe', 'Tells what and where a tensor is, without its values.', { name }),
  copy: command('copy', 'Copies a tensor to a device.', {
    from: name,
    session: z.string().max(256).nullish().describe('The id of the session that has `from`, when that is another.'),
    name,
    device: deviceName,
    replace,
  }),
  'device.check': command('device.check', 'Fails if a device lacks a kernel for an operator or a function.', {
    device: deviceName,
    function: name.nullish(),
    op: name.nullish(),
    dtypes: z.array(dtype.nullable()).max(maximumOperands).nullish().describe("Those of the operator's inputs."),
    attrs: keyedBy(z.string(), z.unknown()).nullish(),
    outputs,
    opset: z.int().min(1).nullish(),
  }),
  'device.create': command('device.create', 'Makes a custom device, which lasts as long as the session.', {
    name: deviceName.describe('Its name, such as "/device:PARALLEL:0".'),
    kind: name.describe('"parallel", "logging", or one that a plugin adds.'),
    devices: z.array(deviceName).min(1).max(maximumCustomDevices).describe('The devices beneath it.'),
  }),
  pack: command('pack', 'Makes one handle of a tensor for each of several devices.', {
    name,
    inputs: z.array(operand).min(1).max(maximumCustomDevices),
    device: deviceName
      .nullish()
      .describe('A parallel device. Left out, an op on any of the devices gets its own tensor.'),
    replace,
  }),
  unpack: command('unpack', "Gives a packed or parallel tensor's components.", { from: name, outputs, fetch, replace }),
  release: command('release', 'Frees names. Unknown ones are ignored.', { names: z.array(name) }),
  sync: command('sync', 'Waits for the executor, and reports the error that halted it.', {}),
  'profile.start': command('profile.start', 'Starts to record what the session does, on all of its executors.', {
    maximumEvents: z
      .int()
      .min(0)
      .max(maximumProfileEvents)
      .nullish()
      .describe(`Later events are only counted. By default ${defaultProfileEvents}.`),
  }),
  'profile.stop': command('profile.stop', "Waits for its executor, and gives the record in Chrome's trace format.", {}),
  'executor.create': command('executor.create', 'Makes a queue of commands that runs beside the others.', {
    name,
    async: z.boolean().nullish(),
    inFlightLimit: inFlightLimit.nullish(),
    replace,
  }),
  'executor.clear': command('executor.clear', 'Lets a halted executor run again.', {}),
  'executor.cancel': command('executor.cancel', "Drops the executor's unfinished commands.", {}),
  'variable.create': command('variable.create', 'Makes a variable, or attaches to a shared one.', {
    name,
    value: operand.nullish().describe('The first value. A shared variable that exists keeps its own.'),
    restore: z.strictObject({ uri, tensor: valueName }).nullish().describe('Takes the first value from a checkpoint.'),
    dtype: dtype.nullish().describe('The dtype of a bare value.'),
    shape: variableShape.nullish(),
    shared: name.nullish().describe('A name by which other sessions can attach to it.'),
    deleteWith: name.nullish().describe('A shared variable on the same task, whose deletion deletes this one too.'),
    device,
    replace,
  }),
  'variable.assign': command('variable.assign', 'Changes a variable.', {
    name,
    value: operand,
    mode: z.enum(['set', 'add', 'sub', 'append']).nullish(),
    indices: operand.nullish().describe('The rows to change. Left out, it is the whole variable.'),
  }),
  'variable.lock': command(
    'variable.lock',
    "Keeps other updates from one task's shared variables until its name is released.",
    {
      name,
      variables: names.min(1),
      replace,
    },
  ),
  'variable.commit': command('variable.commit', 'Sets locked variables, all of them or none.', {
    lock: name,
    variables: names,
    values: z.array(operand).max(maximumOperands),
  }),
  'optimizer.step': command('optimizer.step', "Updates variables from their gradients, as PyTorch's optimisers do.", {
    kind: z.enum(['sgd', 'adam', 'adamw']),
    variables: z.array(name).max(maximumOperands),
    gradients: operands.describe('One for each variable. null leaves that variable alone.'),
    learningRate: operand,
    state: z.string().max(128).nullish().describe('A prefix for the variables that hold its state.'),
    clipNorm: z
      .number()
      .positive()
      .nullish()
      .describe('Scales the gradients down, when their joint norm is above this.'),
    weightDecay: z.number().nonnegative().nullish().describe('By default 0, and 0.01 for adamw.'),
    momentum: z.number().nonnegative().nullish().describe('For sgd. By default 0.'),
    nesterov: z.boolean().nullish().describe('For sgd with momentum.'),
    beta1: fraction.nullish().describe('For adam and adamw. By default 0.9.'),
    beta2: fraction.nullish().describe('For adam and adamw. By default 0.999.'),
    epsilon: z.number().nonnegative().nullish().describe('For adam and adamw. By default 1e-8.'),
  }),
  'tape.start': command('tape.start', 'Starts recording the ops that watched values flow into.', {
    name,
    watch: names.nullish().describe('Tensors to watch. Variables are watched when they are read.'),
    persistent: z.boolean().nullish().describe('Lets the tape give more than one gradient.'),
    replace,
  }),
  'tape.watch': command('tape.watch', 'Watches tensors from now on.', { tape: name, names }),
  'tape.stop': command('tape.stop', 'Stops recording.', { tape: name }),
  'tape.gradient': command('tape.gradient', "Differentiates the targets' sum with respect to each source.", {
    tape: name,
    targets: names.min(1),
    sources: names.min(1),
    outputs,
    outputGradients: operands.nullish().describe('One for each target, in its shape. The default is ones.'),
    unconnected: z.enum(['null', 'zeros']).nullish().describe('What a source gets when it leads to no target.'),
    requireWatched: z.boolean().nullish().describe('Refuses a source that no watched value flowed into.'),
    fetch,
    replace,
  }),
  'trace.start': command('trace.start', "Makes the executor's next commands build a function, and run nothing.", {
    name,
    inputs: z
      .array(z.strictObject({ name, dtype, shape: dimensions }))
      .max(maximumOperands)
      .nullish(),
    replace,
  }),
  'trace.end': command('trace.end', 'Ends the innermost trace, and keeps its function.', {
    outputs: names.nullish().describe('A function that assigns to variables may have none.'),
  }),
  'trace.abort': command('trace.abort', 'Abandons a trace, if one is open.', {
    name: name.nullish().describe('By default the innermost. Those inside it end with it.'),
  }),
  call: command('call', "Runs a function of the session's, or else of the tenant's.", {
    function: name,
    inputs: z
      .union([operands, keyedBy(valueName, operand)])
      .nullish()
      .describe("A list, or by the inputs' names."),
    outputs: z
      .union([z.array(name.nullable()).max(maximumOperands), z.int().min(1), keyedBy(valueName, name.nullable())])
      .nullish()
      .describe("Names, of which null skips an output, a count, or names by the outputs' own. By default all."),
    device,
    fetch,
    replace,
  }),
  'function.import': command('function.import', 'Makes a function of an ONNX model.', {
    name,
    onnx: z.string().nullish().describe('The model in base64.'),
    bytes: byteRange.nullish().describe("The model, as [offset, length] in a binary frame's payload."),
    uri: uri.nullish().describe("The model's file. Its external data may lie beside it."),
    variables: z
      .string()
      .max(128)
      .nullish()
      .describe('Makes each trainable weight a variable, named with this prefix.'),
    trainable: valueNames
      .nullish()
      .describe('Names, in which * stands for any text. By default all that have a gradient.'),
    device: device.describe('Where its variables go.'),
    replace,
  }),
  'function.describe': command('function.describe', "Tells a function's signature.", {
    name,
    values: z.boolean().nullish().describe('Adds its nodes and inner values.'),
  }),
  'function.cut': command('function.cut', 'Makes a function of the part of another between some of its values.', {
    from: name,
    name,
    outputs: valueNames.min(1),
    inputs: valueNames.nullish().describe("Those of the function's own inputs that are still needed come after these."),
    replace,
  }),
  'function.export': command('function.export', "Makes an ONNX model of a function and its variables' values.", {
    name,
    uri: uri.nullish().describe('Where to write it. Left out, the result holds it.'),
    encoding: z.enum(['base64', 'bytes']).nullish(),
  }),
  'function.publish': command('function.publish', "Serves a function, with its variables' values, to every caller.", {
    name,
    as: name.describe('The name to serve it under. A function that has it already is replaced.'),
    batching: batching.nullish(),
  }),
  'checkpoint.list': command('checkpoint.list', "Lists a checkpoint's tensors, and reads none of them.", { uri }),
  'checkpoint.restore': command('checkpoint.restore', 'Reads tensors from a checkpoint: all of them, or none.', {
    uri,
    tensors: z
      .record(name, valueName)
      .nullish()
      .describe('Stored names, by the names to give them. A variable is assigned.'),
    prefix: prefix.describe(
      'Restores every stored tensor as the variable of its name after this prefix, and makes those that are missing.',
    ),
    device: device.describe('Where what is new goes.'),
    replace,
  }),
  'checkpoint.save': command('checkpoint.save', 'Writes tensors and variables to a safetensors file, atomically.', {
    uri,
    tensors: keyedBy(valueName, name).nullish().describe("The session's names, by the names to store them under."),
    prefix: prefix.describe('Saves everything whose name begins with it, under the rest of that name.'),
  }),
  'queue.create': command('queue.create', 'Makes a queue, or attaches to a shared one.', {
    name,
    capacity: z.int().min(1).max(maximumQueueCapacity).nullish().describe('Left out, it only attaches.'),
    shared: name.nullish().describe('A name by which other sessions can attach to it.'),
    device: device.describe('Where dequeued tensors go. A shared queue lives on its task.'),
    replace,
  }),
  'queue.enqueue': command(
    'queue.enqueue',
    'Adds one element of one or more tensors, and blocks while the queue is full.',
    {
      queue: name,
      inputs: z.array(operand).min(1).max(maximumOperands),
      front,
      timeoutMs,
    },
  ),
  'queue.dequeue': command('queue.dequeue', 'Takes the oldest element, and blocks while there is none.', {
    queue: name,
    outputs,
    device: landing,
    fetch,
    timeoutMs,
    replace,
  }),
  'queue.close': command('queue.close', 'Ends enqueuing. What the queue holds can still be dequeued.', { queue: name }),
  send: command('send', 'Leaves a tensor for the `recv` with the same key and devices. It never blocks.', {
    ...rendezvous,
    value: operand,
    front,
  }),
  recv: command('recv', 'Waits for the tensor of a `send`.', {
    ...rendezvous,
    name,
    device: landing.describe('Where the tensor goes, by default to `recvDevice`.'),
    timeoutMs,
    replace,
  }),
};

const empty = z.object({}).meta({ id: 'Empty' });

const description = handle
  .pick({ name: true, dtype: true, shape: true, device: true })
  .extend({
    backingDevice: z.string().describe('The device that holds the bytes.'),
    byteLength: size.optional(),
    state: z.enum(['pending', 'ready', 'failed']),
    error: error.optional().describe('Why it failed.'),
    components: z
      .array(z.object({ device: z.string(), backingDevice: z.string(), byteLength: size.optional() }))
      .optional()
      .describe("Where the bytes of a packed tensor, or of a custom device's, are."),
  })
  .meta({ id: 'Description' });

const handles = z.object({ outputs: z.array(handle.nullable()) }).meta({ id: 'Outputs' });

const signature = z
  .object({
    name: z.string(),
    inputs: z.array(port).readonly(),
    outputs: z.array(port).readonly(),
    variables: z.array(z.string()).describe('The variables that it reads or assigns.'),
    nodes: z
      .array(
        z.object({
          name: z.string(),
          op: z.string(),
          domain: z.string().optional(),
          inputs: z.array(z.string().nullable()),
          outputs: z.array(z.string().nullable()),
        }),
      )
      .optional(),
    values: z
      .array(port.partial({ dtype: true }))
      .optional()
      .describe("One with no dtype is of a type that a session can't hold."),
  })
  .meta({ id: 'Signature' });
export type FunctionSignature = z.infer<typeof signature>;

const storedTensor = z.object({
  name: z.string(),
  dtype: z.string().describe('As it is stored, which may be bfloat16 or a dtype that cannot be restored.'),
  shape: z.array(size).readonly(),
});

export const results = {
  put: handle,
  op: handles,
  read: tensorOutput,
  describe: description,
  copy: handle,
  'device.check': empty,
  'device.create': empty,
  pack: handle,
  unpack: handles,
  release: empty,
  sync: empty,
  'profile.start': empty,
  'profile.stop': profile,
  'executor.create': empty,
  'executor.clear': empty,
  'executor.cancel': empty,
  'variable.create': handle
    .extend({
      created: z.boolean().describe('False when it attached.'),
      declaredShape: variableShape.readonly().optional().describe("A shared variable's."),
    })
    .meta({ id: 'Created' }),
  'variable.assign': empty,
  'variable.lock': empty,
  'variable.commit': empty,
  'optimizer.step': empty,
  'tape.start': empty,
  'tape.watch': empty,
  'tape.stop': empty,
  'tape.gradient': handles,
  'trace.start': empty,
  'trace.end': signature,
  'trace.abort': empty,
  call: handles,
  'function.import': signature,
  'function.describe': signature,
  'function.cut': signature,
  'function.export': z.object({ onnx: z.string().optional(), bytes: bytesOutput }).meta({ id: 'Exported' }),
  'function.publish': empty,
  'checkpoint.list': z.object({ tensors: z.array(storedTensor) }).meta({ id: 'StoredTensors' }),
  'checkpoint.restore': z
    .object({
      missing: z.array(z.string()).optional().describe('Variables with the prefix that the checkpoint lacks, if any.'),
    })
    .meta({ id: 'Restored' }),
  'checkpoint.save': empty,
  'queue.create': empty,
  'queue.enqueue': empty,
  'queue.dequeue': handles,
  'queue.close': empty,
  send: empty,
  recv: handle,
} satisfies Record<CommandType, z.ZodType>;

export type CommandType = keyof typeof commands;
export type Command<Type extends CommandType = CommandType> = z.infer<(typeof commands)[Type]>;
export type Result<Type extends CommandType = CommandType> = z.infer<(typeof results)[Type]>;

const progress = z.object({ bytes: size, totalBytes: size, tensors: size, totalTensors: size });
export type Progress = z.infer<typeof progress>;

/** What the stream sends for one command. The failure of a command with no id says which command it was. */
export const streamReply = z.object({
  id: commandId.optional(),
  result: z.union(Object.values(results)).optional(),
  error: error.optional(),
  progress: progress
    .extend({ id: commandId })
    .optional()
    .describe('How far a long save or restore has come. It is not its reply.'),
  type: z.string().optional(),
  outputs: z.array(z.string()).optional().describe('The names that the command would have bound.'),
  names: z.array(z.string()).optional().describe('The names that the command would have freed.'),
  seq: seq.optional().describe('That of a command with no id that failed.'),
  lastSeq: z.int().optional().describe('The last `seq` that a named stream has accepted, or -1.'),
  dropped: size.optional().describe('How many replies came before those that a new socket is sent again.'),
  serial: size.optional().describe('Ends each message of a numbered stream. It counts those that hold replies.'),
});
export type StreamReply = z.infer<typeof streamReply>;
