import type { Dtype } from '../protocol/dtypes.js';
import { invalid } from '../protocol/errors.js';
import type { Shape } from '../protocol/tensor.js';
import { WithCheckpoints } from './checkpoint-methods.js';
import type { Connection, Outgoing } from './connection.js';
import { GraphFunction } from './function.js';
import type { Placement } from './generated/operators.js';
import { copyLists, OperandWriter, type Operand, type TensorData } from './operands.js';
import type { OpOptions } from './operator-methods.js';
import { Optimizer, type AdamOptions, type SgdOptions } from './optimizer.js';
import { notWhileTracing } from './recording.js';
import { Resource, type Owner } from './resource.js';
import { Tape, type TapeMethods, type TapeOptions } from './tape.js';
import { Tensor } from './tensor.js';
import { isPlain, type Tree } from './trees.js';
import { layoutOf, operandOf, shapeWithin, type DeclaredShape, type Values } from './values.js';
import { Variable } from './variable.js';

export interface TensorOptions extends Placement {
  /** By default a typed array's own, and otherwise float32, bool, string, or int64 for bigints. */
  dtype?: Dtype;
  /** The shape of flat values. */
  shape?: Shape;
}

export interface VariableOptions extends Placement {
  /** By default the value's own, as for a tensor. */
  dtype?: Dtype;
  /** The shapes that it may have, with null for a size that may change. Flat values take this shape. */
  shape?: DeclaredShape;
  /** A name for other sessions to attach to. If it exists already, it keeps its value. */
  shared?: string;
}

export type TapeScope = Scope & TapeMethods;

/**
 * Makes tensors and owns them. A scope is an object and not a global stack, so it is safe across `await`, and many
 * may be open at once.
 */
export class Scope extends WithCheckpoints {
  /** Where its ops, calls, tensors and variables go, unless they name a device. With none, the server decides. */
  readonly device: string | undefined;
  readonly #owner: Owner;
  readonly #parent: Scope | undefined;
  /** The scope whose resources and lifetime this one has: itself, unless it came from `on`. */
  readonly #original: Scope;
  #ended = false;

  /** @internal */
  constructor(connection: Connection, parent?: Scope, view?: { of: Scope; device: string | undefined }) {
    super();
    this.device = (view ?? parent)?.device;
    this.#parent = parent;
    this.#original = view?.of ?? this;
    // The scopes that a session opens are separate pieces of work, and the scopes inside one are part of it.
    const group = parent && parent.#parent ? parent.#owner.group : { outermost: !parent };
    this.#owner = view ? view.of.#owner : { connection, group, resources: new Set() };
  }

  /** This same scope, but placing its work on `device`, as the scopes that it opens do. `null` places nothing. */
  readonly on = (device: string | null): Scope => {
    if (device !== null && typeof device !== 'string')
      throw invalid('on takes the name of a device, such as "CPU:1", or null for none.');
    if (device === (this.device ?? null)) return this;
    return new Scope(this.#owner.connection, this.#parent, { of: this.#original, device: device ?? undefined });
  };

  readonly tensor = (values: Values, { dtype, shape, device = this.device }: TensorOptions = {}): Tensor => {
    const writer = this.#writer();
    const value = writer.write(operandOf(values, dtype, shape));
    const name = this.#owner.connection.freshName();
    this.#send({ type: 'put', name, value, device }, writer);
    const layout = layoutOf(values, dtype, shape);
    return new Tensor(name, this.#owner, () => layout);
  };

  readonly variable = (first: Values | Tensor | TensorData, options: VariableOptions = {}): Variable => {
    const isTyped = first instanceof Tensor || (typeof first === 'object' && 'dtype' in first);
    const operand = isTyped ? first : operandOf(first, options.dtype, shapeWithin(options.shape, first));
    return this.#createVariable(operand, options);
  };

  /** Makes a variable whose first value is a checkpoint's tensor. A shared one that exists keeps its own. */
  readonly loadVariable = (uri: string, tensor: string, options: VariableOptions = {}): Variable =>
    this.#createVariable(null, options, { uri, tensor });

  /** Finds a shared variable and never makes one, so that a restarted server cannot reset a model unnoticed. */
  readonly attach = (shared: string, expected: Omit<VariableOptions, 'shared'> = {}): Variable =>
    this.#createVariable(null, { ...expected, shared });

  /** Calls any operator by ONNX's name, for an old opset or a name that is known only at run time. */
  readonly op = (
    op: string,
    operands: readonly (Operand | null | undefined)[],
    attributes: Readonly<Record<string, unknown>> = {},
    { outputs: count = 1, opset, device = this.device }: OpOptions = {},
  ): Tensor[] => {
    const writer = this.#writer();
    const inputs = operands.map((operand) => writer.write(operand));
    let attrs: Record<string, unknown> | undefined;
    for (const [name, value] of Object.entries(attributes)) {
      const isTensor = typeof value === 'object' && value !== null && 'dtype' in value;
      if (value instanceof GraphFunction) value.useIn(this.#owner.connection);
      (attrs ??= {})[name] =
        value instanceof GraphFunction ? value.name : isTensor ? writer.write(value as Operand) : copyLists(value);
    }
    const { connection } = this.#owner;
    const outputs: string[] = [];
    while (outputs.length < count) outputs.push(connection.freshName());
    this.#send({ type: 'op', op, inputs, attrs, outputs, opset, device, release: undefined }, writer);
    return outputs.map((name) => new Tensor(name, this.#owner));
  };

  /**
   * Runs `body` in a new scope, and frees that scope's tensors when the body returns, throws, or its promise settles.
   * The tensors, variables, optimisers, functions and queues that it returns, alone or in arrays and plain objects, pass to this scope.
   */
  readonly scope = <Returned>(body: (scope: Scope) => Returned): Returned => {
    const inner = new Scope(this.#owner.connection, this);
    const finish = <Value>(value: Value): Value => {
      for (const resource of this.#original.#ended ? [] : resourcesIn(value, new Set())) {
        if (inner.#owner.resources.has(resource)) resource.moveTo(this.#owner);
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

  /** Like `scope`, with a gradient tape that records until the scope's first gradient or its end. */
  readonly tape = <Returned>(body: (tape: TapeScope) => Returned, options: TapeOptions = {}): Returned =>
    this.scope((inner) => {
      const { watch, gradient } = new Tape(inner.#owner, options);
      return body(Object.assign(inner, { watch, gradient }));
    });

  readonly sgd = <const Variables extends Tree<Variable>>(variables: Variables, options: SgdOptions) =>
    new Optimizer(this.owner, 'sgd', variables, options);

  readonly adam = <const Variables extends Tree<Variable>>(variables: Variables, options: AdamOptions) =>
    new Optimizer(this.owner, 'adam', variables, options);

  readonly adamw = <const Variables extends Tree<Variable>>(variables: Variables, options: AdamOptions) =>
    new Optimizer(this.owner, 'adamw', variables, options);

  /** Takes a tensor, variable, optimiser, function or queue over from an inner scope, so that it lives as long as this one. */
  readonly keep = <Kept extends Resource>(resource: Kept): Kept => {
    resource.useIn(this.owner.connection);
    for (const part of resourcesIn(resource, new Set())) part.moveTo(this.#owner);
    return resource;
  };

  /** @internal */
  get owner(): Owner {
    if (this.#original.#ended) throw invalid('This scope has ended. Await its work before its body returns.');
    return this.#owner;
  }

  #createVariable(
    operand: Operand | null,
    options: VariableOptions,
    restore?: { uri: string; tensor: string },
  ): Variable {
    const { dtype, shape, shared, device = this.device } = options;
    if (this.#owner.connection.recording) throw notWhileTracing('make a variable');
    const writer = this.#writer();
    const value = writer.write(operand);
    const { connection } = this.#owner;
    const name = connection.freshName();
    connection.issueReceipts();
    this.#send(
      { type: 'variable.create', name, value, restore, dtype, shape: shape && [...shape], shared, device },
      writer,
    );
    return new Variable(name, this.#owner, shared);
  }

  #end(): void {
    this.#ended = true;
    for (const resource of this.#owner.resources) resource.release();
  }

  #writer(): OperandWriter {
    return new OperandWriter(this.owner.connection);
  }

  #send(command: Outgoing, writer: OperandWriter): void {
    this.#owner.connection.send(command, this.#owner.group);
    writer.finish();
  }
}

function resourcesIn(value: unknown, seen: Set<unknown>): Resource[] {
  if (value instanceof GraphFunction) return [value, ...value.ownVariables];
  if (value instanceof Resource) return [value];
  if (!isPlain(value) || seen.has(value)) return [];
  seen.add(value);
  return Object.values(value).flatMap((item) => resourcesIn(item, seen));
}
