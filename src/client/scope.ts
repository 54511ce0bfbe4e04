import type { Dtype } from '../protocol/dtypes.js';
import { invalid } from '../protocol/errors.js';
import type { FixedData, Shape } from '../protocol/tensor.js';
import type { Connection, Outgoing } from './connection.js';
import { copyLists, dtypeOf, OperandWriter, type Operand } from './operands.js';
import { WithOperators, type OpOptions } from './operator-methods.js';
import { Tensor, type Element, type Nested, type Owner } from './tensor.js';

export interface TensorOptions {
  /** By default a typed array's own, and otherwise float32, bool or string. */
  dtype?: Dtype;
  /** The shape of flat values. Its dtype must then be given or follow from a typed array, or it is float32. */
  shape?: Shape;
}

/**
 * Makes tensors and owns them. A scope is an object and not a global stack, so it is safe across `await`, and many
 * may be open at once.
 */
export class Scope extends WithOperators {
  readonly #owner: Owner;
  readonly #parent: Scope | undefined;
  #ended = false;

  /** @internal */
  constructor(connection: Connection, parent?: Scope) {
    super();
    this.#parent = parent;
    // The scopes that a session opens are separate pieces of work, and the scopes inside one are part of it.
    const group = parent && parent.#parent ? parent.#owner.group : this;
    this.#owner = { connection, group, tensors: new Set() };
  }

  readonly tensor = (values: FixedData | Nested<Element>, { dtype, shape }: TensorOptions = {}): Tensor => {
    const writer = this.#writer();
    const natural = ArrayBuffer.isView(values) ? dtypeOf(values) : typeof values === 'string' ? 'string' : undefined;
    const known = dtype ?? natural ?? (shape && 'float32');
    const value = writer.write(known ? { dtype: known, shape, data: values } : (values as Operand));
    const name = this.#owner.connection.freshName();
    return this.#send({ type: 'put', name, value }, writer, [name])[0]!;
  };

  /** Calls any operator by ONNX's name, for an old opset or a name that is known only at run time. */
  readonly op = (
    op: string,
    operands: readonly (Operand | null | undefined)[],
    attributes: Readonly<Record<string, unknown>> = {},
    { outputs: count = 1, opset, device }: OpOptions = {},
  ): Tensor[] => {
    const writer = this.#writer();
    const inputs = operands.map((operand) => writer.write(operand));
    let attrs: Record<string, unknown> | undefined;
    for (const [name, value] of Object.entries(attributes)) {
      const isTensor = typeof value === 'object' && value !== null && 'dtype' in value;
      (attrs ??= {})[name] = isTensor ? writer.write(value as Operand) : copyLists(value);
    }
    const outputs: string[] = [];
    while (outputs.length < count) outputs.push(this.#owner.connection.freshName());
    return this.#send({ type: 'op', op, inputs, attrs, outputs, opset, device }, writer, outputs);
  };

  /**
   * Runs `body` in a new scope, and frees that scope's tensors when the body returns, throws, or its promise settles.
   * The tensors that it returns, alone or in arrays and plain objects, pass to this scope.
   */
  readonly scope = <Returned>(body: (scope: Scope) => Returned): Returned => {
    const inner = new Scope(this.#owner.connection, this);
    const finish = <Value>(value: Value): Value => {
      for (const tensor of this.#ended ? [] : tensorsIn(value, new Set())) {
        if (inner.#owner.tensors.has(tensor)) tensor.moveTo(this.#owner);
      }
      inner.#end();
      return value;
    };
    const abandon = (error: unknown): never => {
      inner.#end();
      throw error;
    };
    try {
      const returned = body(inner);
      return returned instanceof Promise ? (returned.then(finish, abandon) as Returned) : finish(returned);
    } catch (error) {
      return abandon(error);
    }
  };

  /** Takes a tensor over from an inner scope, so that it lives as long as this one. */
  readonly keep = (tensor: Tensor): Tensor => {
    this.#writer().write(tensor);
    tensor.moveTo(this.#owner);
    return tensor;
  };

  #end(): void {
    this.#ended = true;
    for (const tensor of this.#owner.tensors) tensor.release();
  }

  #writer(): OperandWriter {
    if (this.#ended) throw invalid('This scope has ended. Await its work before its body returns.');
    return new OperandWriter(this.#owner.connection);
  }

  #send(command: Outgoing, writer: OperandWriter, names: readonly string[]): Tensor[] {
    const { connection, group } = this.#owner;
    connection.send(command, group);
    if (writer.borrows) connection.flush();
    return names.map((name) => new Tensor(name, this.#owner));
  }
}

function tensorsIn(value: unknown, seen: Set<unknown>): Tensor[] {
  if (value instanceof Tensor) return [value];
  if (typeof value !== 'object' || value === null || seen.has(value)) return [];
  seen.add(value);
  const isPlain = Array.isArray(value) || Object.getPrototypeOf(value) === Object.prototype;
  return isPlain ? Object.values(value).flatMap((item) => tensorsIn(item, seen)) : [];
}
