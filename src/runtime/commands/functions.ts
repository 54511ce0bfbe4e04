import type { Command } from '../../protocol/commands.js';
import { invalid, labelled, quote } from '../../protocol/errors.js';
import { maximumNameLength } from '../../protocol/limits.js';
import { decodeBase64, jsonLengthOf, slicePayload } from '../../protocol/tensor-json.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { EagerEmitter } from '../emitter.js';
import { anatomyOf, cut } from '../functions/anatomy.js';
import { exportFunction } from '../functions/export.js';
import { GraphFunction, type Capture } from '../functions/function.js';
import { importFunction } from '../functions/import.js';
import { bindFunction, findFunction, functionSignature, withFunctions } from '../functions/registry.js';
import { PrivateVariable } from '../variables/variable.js';
import type { Context, Handlers } from './context.js';
import { chargeReply, checkEncoding } from './reads.js';

type Types = 'function.import' | 'function.describe' | 'function.cut' | 'function.export';

export const functionHandlers: Handlers<Types> = {
  'function.import': (command, caller) =>
    about(command, async () => {
      const { name, uri, variables: prefix, trainable, replace } = command;
      const context = caller.in(undefined);
      const { files } = context.session;
      context.compute();
      context.names.checkFree(name, replace);
      if (trainable && prefix == null)
        throw invalid('"trainable" needs "variables": a prefix for their names, which may be "".');
      if (command.device != null && prefix == null)
        throw invalid('"device" is for its "variables". A call has a device of its own.');
      const bytes = await bytesOf(command, context);
      const external = uri == null ? undefined : files.beside(uri);
      const imported = await importFunction(bytes, context, {
        readExternal: external?.read,
        training:
          prefix == null
            ? undefined
            : {
                patterns: trainable ?? undefined,
                makeVariables: (weights) => makeVariables(command, prefix, weights, context),
              },
      }).finally(external?.close);
      const signature = bindFunction(context, name, imported, replace);
      return () => signature;
    }),

  'function.describe': (command, context) =>
    about(command, async () => {
      context.task.waits = true;
      const described = await withFunctions(context, [command.name], () => findFunction(context, command.name));
      const anatomy = command.values ? await context.waitFor(anatomyOf(described, context.session.devices[0])) : {};
      return () => ({ ...functionSignature(command.name, described), ...anatomy });
    }),

  'function.cut': (command, context) =>
    about({ ...command, name: command.from }, async () => {
      const { from, name, inputs, outputs, replace } = command;
      context.compute();
      context.shared.names.checkFree(name, replace);
      const part = await withFunctions(context, [from], () =>
        context.waitFor(cut(findFunction(context, from), inputs ?? [], outputs, context.session.devices[0])),
      );
      const signature = bindFunction(context, name, new GraphFunction(part), replace);
      return () => signature;
    }),

  'function.export': (command, context) =>
    about(command, async () => {
      const { name, uri } = command;
      const encoding = command.encoding ?? 'base64';
      checkEncoding(context, encoding);
      context.task.waits = true;
      const bytes = await withFunctions(context, [name], () => exportFunction(findFunction(context, name), context));
      if (uri != null) {
        await context.waitFor(context.session.files.write(uri, bytes));
        return () => ({});
      }
      chargeReply(context, jsonLengthOf(0, bytes.length, encoding), bytes.length);
      const refusal = context.shared.holdValue(bytes.length);
      if (refusal) throw refusal;
      const buffer = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length);
      return () => (encoding === 'bytes' ? { bytes } : { onnx: buffer.toString('base64') });
    }),
};

function about<Result>({ type, name }: Command<Types>, handle: () => Result): Result {
  return labelled(`${type} ${quote(name)}`, handle);
}

/** Bytes of the function's own, since it keeps them. A file is read only after the commands that may write it. */
async function bytesOf({ onnx, bytes, uri }: Command<'function.import'>, context: Context): Promise<Uint8Array> {
  if ([onnx, bytes, uri].filter((form) => form != null).length !== 1)
    throw invalid('It takes exactly one of "onnx", "bytes" and "uri".');
  if (onnx != null) return decodeBase64(onnx, 'onnx');
  if (bytes != null) return new Uint8Array(slicePayload(context.shared.options.payload, ...bytes));
  await context.catchUp();
  return context.waitFor(context.session.files.read(uri!));
}

/** Every name is checked before any is bound. */
function makeVariables(
  { name: functionName, device, replace }: Command<'function.import'>,
  prefix: string,
  weights: ReadonlyMap<string, HostTensor>,
  context: Context,
): Capture[] {
  const named = [...weights].map(([weight, value]) => [prefix + weight, value] as const);
  for (const [name] of named) {
    if (name === functionName) throw invalid('One of its variables would have its name. Choose another prefix.');
    context.names.checkFree(name, replace);
    if (name.length > maximumNameLength) {
      throw invalid(
        `The name ${quote(name)} is longer than ${maximumNameLength} characters. Leave that weight out of "trainable".`,
      );
    }
  }
  const emitter = new EagerEmitter(context, { target: context.target(device), tapes: [] });
  return named.map(([name, value]) => {
    const variable = new PrivateVariable(emitter.resident(value));
    context.names.bind(context.task, name, variable, replace);
    return { resource: variable, name };
  });
}
