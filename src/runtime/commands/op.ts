import type { Command } from '../../protocol/commands.js';
import { invalid, labelled, within } from '../../protocol/errors.js';
import type { Operand } from '../../protocol/schemas.js';
import { EagerEmitter } from '../emitter.js';
import { then, type Eventually } from '../eventually.js';
import { label } from '../ops/operands.js';
import { parameterAt, signatureOf, type Signature } from '../ops/signatures.js';
import { checkSupported } from '../ops/support.js';
import { isControlFlow } from '../ops/traits.js';
import type { Context, Handlers, Report } from './context.js';
import { runControlFlow } from './control-flow.js';
import { givenAs, type Given } from './given.js';
import { deliver } from './outputs.js';
import { releaseAll } from './tensors.js';

const noAttributes = {};

export const opHandlers: Handlers<'op'> = {
  op(command, context) {
    const signature = signatureOf(command.op, command.opset ?? undefined);
    const report = isControlFlow(signature)
      ? runControlFlow(signature, command, context)
      : labelled(signature.name, () => runOperator(signature, command, context));
    const { release } = command;
    if (!release) return report;
    return then(report, (ready) => {
      releaseAll(release, context);
      return ready;
    });
  },
};

function runOperator(signature: Signature, command: Command<'op'>, context: Context): Eventually<Report<'op'>> {
  checkSupported(signature);
  context.compute();
  const emitter = new EagerEmitter(context, { target: context.target(command.device), isCallers: true });
  if (command.randomKey != null) emitter.randomKey = keyOf(command.randomKey, context);
  const given = command.inputs ?? [];
  const operands = given.map((operand, position) => {
    try {
      return operand === null ? null : context.operand(operand);
    } catch (error) {
      throw parameterAt(signature.inputs, position) ? within(label(signature, position), error) : error;
    }
  });
  return emitter.attempt(() =>
    deliver(
      command,
      emitter.apply(signature, operands, command.attrs ?? noAttributes, command.outputs, given),
      context,
    ),
  );
}

function keyOf(operand: Operand, context: Context): Given {
  const key = givenAs(context, operand, 'uint64', '"randomKey"');
  if (key.shape?.length) throw invalid('"randomKey" must be a scalar.');
  return key;
}
