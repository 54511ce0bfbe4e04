/** Reads of tensors' values for a command's result. */
import { widthOf } from '../../protocol/dtypes.js';
import { EagerError, invalid } from '../../protocol/errors.js';
import type { Encoding, TensorOutput } from '../../protocol/schemas.js';
import { encodeTensor, jsonLengthOf } from '../../protocol/tensor-json.js';
import { byteLengthOf, elementCount, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { EagerEmitter } from '../emitter.js';
import { Trace } from '../functions/trace.js';
import type { Handle } from '../handle.js';
import { Composite } from '../placement/composite.js';
import { plainFor } from '../placement/copies.js';
import { Step } from '../task.js';
import type { Context } from './context.js';

export function checkEncoding({ shared }: Context, encoding: Encoding): void {
  if (encoding === 'bytes' && !shared.options.binary) {
    throw invalid('The "bytes" encoding needs the WebSocket. Use "base64", or a GET with an Accept header.');
  }
}

/** Counts values against what the list may read. */
export function chargeReply({ shared, task }: Context, jsonBytes: number, byteLength: number): void {
  shared.chargeReply(jsonBytes, byteLength);
  task.replyBytes += byteLength;
}

/** A packed tensor, or a custom device's, is read as the plain one that it stands for. */
export function readable(context: Context, handle: Handle): Handle {
  if (!(handle instanceof Composite)) return handle;
  return plainFor(new EagerEmitter(context.in(undefined), { tapes: [] }), handle, undefined);
}

/** The returned function gives the values, once the command's steps have run. */
export function queueRead(context: Context, given: Handle, encoding: Encoding): () => TensorOutput {
  const handle = readable(context, given);
  checkEncoding(context, encoding);
  if (handle.device instanceof Trace) {
    const message = 'A tensor in a trace has no value to read. Make it an output in trace.end, and call the function.';
    throw new EagerError('FAILED_PRECONDITION', message);
  }
  context.task.waits = true;

  const { dtype, shape } = handle;
  const charge = (sizes: Shape, strings?: string[]): void => {
    if (dtype === 'string') {
      const { length } = JSON.stringify(strings);
      return chargeReply(context, length, length);
    }
    const elements = elementCount(sizes);
    const byteLength = elements * widthOf(dtype);
    chargeReply(context, jsonLengthOf(elements, byteLength, encoding), byteLength);
  };
  // Where the size is known, too large a read is refused before anything is moved.
  const isSized = shape !== undefined && dtype !== 'string';
  if (isSized) charge(shape);

  const refuses = (value: HostTensor): EagerError | undefined => {
    const byteLength = byteLengthOf(value);
    return context.shared.holdValue(Math.max(byteLength, jsonLengthOf(value.data.length, byteLength, encoding)));
  };
  const step = new Step(context.task, handle.device, { kind: 'read' }, [handle], [], { refuses });
  return () => {
    // It may be the value of an update that was taken back after the read had run.
    if (handle.failure) throw handle.failure;
    const value = step.value!;
    if (!isSized) charge(value.shape, value.data as string[]);
    return encodeTensor(value, encoding);
  };
}
