import type { Command } from '../../protocol/commands.js';
import { invalid, quote, within, type EagerError } from '../../protocol/errors.js';
import { maximumOperands } from '../../protocol/limits.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { Handle } from '../handle.js';
import { readAttributes } from '../ops/attributes.js';
import { explainFailure } from '../ops/explain.js';
import type { Attributes } from '../ops/graph.js';
import { label, matchOperands } from '../ops/operands.js';
import { resolveOperation } from '../ops/operation.js';
import { parameterAt, requiredCount, signatureOf, type Signature } from '../ops/signatures.js';
import { checkSupported } from '../ops/support.js';
import { Step } from '../task.js';
import type { Context, Handlers } from './context.js';
import { describeHandle } from './tensors.js';

type Operands = readonly (Handle | HostTensor | null)[];

export const opHandlers: Handlers<'op'> = {
  op(command, context) {
    const signature = signatureOf(command.op, command.opset ?? undefined);
    const encoding = command.fetch === true ? 'data' : command.fetch;
    try {
      const handles = run(signature, command, context);
      const given = Array.isArray(command.outputs) ? command.outputs : undefined;
      const outputs = handles.map((handle, position) => {
        if (!handle) return null;
        const name = given?.[position] ?? (encoding ? undefined : context.session.freshName());
        if (name !== undefined) context.names.bind(context.task, name, handle.retain(), command.replace);
        return { name, handle, values: encoding ? context.read(handle, encoding) : undefined };
      });
      return () => ({
        outputs: outputs.map(
          (output) => output && { ...describeHandle(output.name, output.handle), ...output.values?.() },
        ),
      });
    } catch (error) {
      throw within(signature.name, error);
    }
  },
};

/** Queues the op, and returns a handle for each output that is not skipped. */
function run(signature: Signature, command: Command<'op'>, context: Context): (Handle | null)[] {
  checkSupported(signature);
  context.compute();
  const device = context.device(command.device);
  const given = command.inputs ?? [];
  const operands = matchOperands(
    signature,
    given.map((operand, position) => {
      try {
        return operand === null ? null : context.operand(operand);
      } catch (error) {
        throw parameterAt(signature.inputs, position) ? within(label(signature, position), error) : error;
      }
    }),
  );
  let attributes = readAttributes(signature, command.attrs ?? {}, context.shared.options.payload);
  const wanted = wantedOutputs(signature, command.outputs, operands, attributes);
  if (signature.name === 'Split') attributes = withPartCount(signature, attributes, operands, wanted.length);
  const graph = resolveOperation(signature, operands, attributes, wanted);

  const handles = operands.map((operand) => (operand && 'data' in operand ? context.upload(operand, device) : operand));
  const inputs = handles.filter((handle) => handle !== null);
  if (graph.nodes[0]!.key) {
    inputs.push(context.upload(context.session.draws.nextKey(attributes.seed as number | undefined), device));
  }
  const outputs = graph.outputs.map(({ dtype }) => new Handle(dtype, device));
  const explain = (error: EagerError): EagerError => {
    const nameAt = (position: number) => (typeof given[position] === 'string' ? given[position] : undefined);
    const named = handles.map((handle, position) => handle && { ...handle, name: nameAt(position) });
    return error.reason === 'ENGINE_DIED' ? error.within(signature.name) : explainFailure(signature, named, error);
  };
  new Step(context.task, device, { kind: 'run', graph }, inputs, outputs, explain);
  let next = 0;
  return wanted.map((isWanted) => (isWanted ? outputs[next++]! : null));
}

function wantedOutputs(
  signature: Signature,
  outputs: Command<'op'>['outputs'],
  operands: Operands,
  attributes: Attributes,
): boolean[] {
  if (!Array.isArray(outputs)) {
    const count = outputs ?? statedPartCount(signature, operands, attributes) ?? requiredCount(signature.outputs);
    return new Array<boolean>(Math.max(count, 1)).fill(true);
  }
  const names = outputs.filter((name) => name !== null);
  if (names.length === 0) throw invalid('Every output is skipped. Name at least one.');
  if (names.length > 1 && new Set(names).size < names.length) {
    throw invalid(
      `"outputs" has the name ${quote(names.find((name, position) => names.indexOf(name) < position))} twice.`,
    );
  }
  return outputs.map((name) => name !== null);
}

/** How many parts a Split makes, where its attributes or its second input say so. */
function statedPartCount({ name }: Signature, [, sizes]: Operands, attributes: Attributes): number | undefined {
  if (name !== 'Split') return undefined;
  const count = Number(
    attributes.num_outputs ?? (attributes.split as number[] | undefined)?.length ?? sizes?.shape?.[0],
  );
  if (count < 1 || count > maximumOperands) throw invalid(`It makes 1 to ${maximumOperands} parts, not ${count}.`);
  return Number.isNaN(count) ? undefined : count;
}

/** From opset 18 on, Split wants to be told a count that `outputs` already gives. */
function withPartCount(signature: Signature, attributes: Attributes, operands: Operands, count: number): Attributes {
  const stated = statedPartCount(signature, operands, attributes) ?? count;
  if (stated !== count) throw invalid(`It makes ${stated} parts, but "outputs" has ${count}. Skip a part with null.`);
  return 'num_outputs' in signature.attributes && !operands[1] ? { ...attributes, num_outputs: count } : attributes;
}
