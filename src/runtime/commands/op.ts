import { labelled, within } from '../../protocol/errors.js';
import { EagerEmitter } from '../emitter.js';
import { label } from '../ops/operands.js';
import { parameterAt, signatureOf } from '../ops/signatures.js';
import { checkSupported } from '../ops/support.js';
import { isControlFlow } from '../ops/traits.js';
import type { Handlers } from './context.js';
import { runControlFlow } from './control-flow.js';
import { deliver } from './outputs.js';

export const opHandlers: Handlers<'op'> = {
  op(command, context) {
    const signature = signatureOf(command.op, command.opset ?? undefined);
    if (isControlFlow(signature)) return runControlFlow(signature, command, context);
    return labelled(signature.name, () => {
      checkSupported(signature);
      context.compute();
      const emitter = new EagerEmitter(context, { target: context.target(command.device), isCallers: true });
      const given = command.inputs ?? [];
      const operands = given.map((operand, position) => {
        try {
          return operand === null ? null : context.operand(operand);
        } catch (error) {
          throw parameterAt(signature.inputs, position) ? within(label(signature, position), error) : error;
        }
      });
      return emitter.attempt(() =>
        deliver(command, emitter.apply(signature, operands, command.attrs ?? {}, command.outputs, given), context),
      );
    });
  },
};
