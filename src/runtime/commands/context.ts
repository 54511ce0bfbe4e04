/** What a command's handler may use. */
import type { Command, CommandType, Result } from '../../protocol/commands.js';
import { exhausted, invalid } from '../../protocol/errors.js';
import { maximumJsonReplyBytes } from '../../protocol/limits.js';
import type { Encoding, Operand, TensorOutput } from '../../protocol/schemas.js';
import { decodeTensor, encodeTensor, jsonLengthOf } from '../../protocol/tensor-json.js';
import { byteLengthOf, type HostTensor } from '../../protocol/tensor.js';
import { isNonFinite } from '../../protocol/values.js';
import { findDevice } from '../devices/device-names.js';
import type { Device } from '../devices/device.js';
import { Executor } from '../executor.js';
import { Handle } from '../handle.js';
import { Names } from '../names.js';
import { isBare, type Bare } from '../ops/operands.js';
import type { Session } from '../session.js';
import { Step, type Task } from '../task.js';
import { ownExecutor, type Waiter } from '../turns.js';

export interface ListOptions {
  /** What `bytes` ranges in the commands point into. It is only lent, until the commands have settled. */
  payload?: Uint8Array | undefined;
  /** Whether the transport can carry results in the `bytes` encoding. */
  binary?: boolean;
  /** Holds the answer until every command has finished, even on an asynchronous executor. */
  waitForAll?: boolean;
}

/**
 * Checks a command, binds its names and queues its steps, all without waiting. If it throws, that is all taken back.
 * It returns a function that builds the result, which is called when the steps have run, or sooner for a reply that
 * does not wait.
 */
export type Handler<Type extends CommandType> = (command: Command<Type>, context: Context) => () => Result<Type>;
export type Handlers<Types extends CommandType> = { [Type in Types]: Handler<Type> };

/** What the commands of one list share. */
export class ListContext {
  readonly names: Names;
  #jsonBytes = 0;
  #binaryBytes = 0;

  constructor(
    readonly session: Session,
    readonly list: Waiter,
    readonly options: ListOptions,
  ) {
    this.names = new Names(session.namespace, session.limits.names);
  }

  for(task: Task, executor: Executor): Context {
    return new Context(this, task, executor);
  }

  executorNamed(name: string): Executor {
    return name === ownExecutor ? this.session.executor : this.names.get(name, Executor);
  }

  /** Encodes a value for the caller, within what one list may read. */
  encode(value: HostTensor, encoding: Encoding): TensorOutput {
    const [jsonBytes, binaryBytes] = [jsonLengthOf(value, encoding), byteLengthOf(value)];
    if (this.#jsonBytes + jsonBytes > maximumJsonReplyBytes) {
      throw exhausted(
        `One list of commands may read ${maximumJsonReplyBytes} bytes of JSON. Read less at once, or read it as bytes.`,
      );
    }
    const { tensorBytes } = this.session.limits;
    if (this.#binaryBytes > 0 && this.#binaryBytes + binaryBytes > Math.max(tensorBytes, maximumJsonReplyBytes)) {
      throw exhausted(`One list of commands may read ${tensorBytes} bytes (--max-tensor-bytes). Read less at once.`);
    }
    this.#jsonBytes += jsonBytes;
    this.#binaryBytes += binaryBytes;
    return encodeTensor(value, encoding);
  }
}

/** One command's view of its session. */
export class Context {
  readonly session: Session;
  readonly names: Names;

  constructor(
    readonly shared: ListContext,
    readonly task: Task,
    readonly executor: Executor,
  ) {
    this.session = shared.session;
    this.names = shared.names;
  }

  device(name: string | null | undefined): Device {
    return name == null ? this.session.devices[0] : findDevice(this.session.devices, name);
  }

  operand(operand: Operand): Handle | HostTensor | Bare {
    // JSON has no other way to write these as bare numbers. A tensor of that name goes first.
    if (isNonFinite(operand) && !this.names.find(operand)) return operand;
    if (typeof operand === 'string') return this.names.get(operand, Handle);
    return isBare(operand) ? operand : decodeTensor(operand, this.shared.options.payload);
  }

  /** Call before queuing anything that takes memory on a device. */
  compute(): void {
    const { bytes, limits } = this.session;
    if (bytes > limits.sessionBytes) {
      throw exhausted(`The session holds ${bytes} bytes, past its ${limits.sessionBytes} (--max-session-bytes).`);
    }
    this.task.computes = true;
  }

  /** The handle lives as long as a step or a name holds it. */
  upload(value: HostTensor, device: Device): Handle {
    const { tensorBytes } = this.session.limits;
    const byteLength = byteLengthOf(value);
    if (byteLength > tensorBytes) {
      throw exhausted(`The tensor has ${byteLength} bytes, and the limit is ${tensorBytes} (--max-tensor-bytes).`);
    }
    const handle = new Handle(value.dtype, device);
    handle.shape = value.shape;
    new Step(this.task, device, { kind: 'put', value }, [], [handle]);
    return handle;
  }

  /** Queues a read. The returned function gives the values, once the command's steps have run. */
  read(handle: Handle, encoding: Encoding): () => TensorOutput {
    if (encoding === 'bytes' && !this.shared.options.binary) {
      throw invalid('The "bytes" encoding needs the WebSocket. Use "base64", or GET the tensor with an Accept header.');
    }
    this.task.waits = true;
    const step = new Step(this.task, handle.device, { kind: 'read' }, [handle], []);
    return () => {
      this.task.replyBytes += byteLengthOf(step.value!);
      return this.shared.encode(step.value!, encoding);
    };
  }
}
