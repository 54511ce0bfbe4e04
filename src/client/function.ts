import type { Command, CommandType, FunctionSignature, Result } from '../protocol/commands.js';
import type { Outgoing } from './connection.js';
import { fixedLayout, type Layout } from './layout.js';
import { OperandWriter, type Operand } from './operands.js';
import { Resource, type Owner } from './resource.js';
import { Tensor } from './tensor.js';
import type { Variable } from './variable.js';

export type Signature = FunctionSignature;

/** What a call needs to know of its function. A traced one's signature comes later than its first calls go. */
export interface Callee {
  readonly name: string;
  readonly outputCount: number;
  /** The variables that a call changes. */
  readonly updates: readonly string[];
  readonly outputLayout: (position: number) => Layout | undefined;
}

interface Parts {
  name: string;
  outputNames: readonly string[];
  signature: Signature | Promise<Signature | undefined> | undefined;
  variables?: Record<string, Variable>;
  updates?: readonly string[];
}

/** A whole graph on the server, which runs as one call. */
export class GraphFunction extends Resource {
  readonly name: string;
  readonly outputNames: readonly string[];
  /** The weights that were imported as variables, by their names in the model. They outlive the function. */
  readonly variables: Readonly<Record<string, Variable>>;
  /** @internal */
  readonly callee: Callee;

  /** @internal */
  constructor(owner: Owner, { name, outputNames, signature, variables = {}, updates = [] }: Parts) {
    super(owner);
    this.name = name;
    this.outputNames = outputNames;
    this.variables = variables;
    this.callee = { name, outputCount: outputNames.length, updates, outputLayout: outputLayoutsOf(signature) };
  }

  /** Its inputs and outputs, and with `values` its nodes and inner values, to show where it can be cut. */
  describe({ values }: { values?: boolean } = {}): Promise<Signature> {
    return this.#ask('function.describe', { values });
  }

  /** A self-contained ONNX model, with its variables' current values. With a `uri` the server stores it. */
  export(): Promise<Uint8Array>;
  export(target: { uri: string }): Promise<void>;
  async export(target?: { uri: string }): Promise<Uint8Array | void> {
    return (await this.#ask('function.export', target ? { uri: target.uri } : { encoding: 'bytes' })).bytes;
  }

  /** Lets every session of the tenant call it as `name`, with its variables' current values. */
  async publish(name: string, { batching }: Pick<Command<'function.publish'>, 'batching'> = {}): Promise<void> {
    await this.#ask('function.publish', { as: name, batching });
  }

  /** @internal Those that go with it to another scope. */
  get ownVariables(): Variable[] {
    return this.isReleased ? [] : Object.values(this.variables).filter((each) => this.owner.resources.has(each));
  }

  protected get noun(): string {
    return 'function';
  }

  protected names(): string[] {
    return [this.name];
  }

  async #ask<Type extends CommandType>(type: Type, fields: object): Promise<Result<Type>> {
    const { connection, group } = this.owner;
    try {
      return await connection.request<Type>({ type, name: this.name, ...fields } as never, group);
    } catch (error) {
      throw connection.takeFailure(this.name, group) ?? error;
    }
  }
}

/** A function that the tenant holds, and that the session only names. */
export class PublishedFunction extends GraphFunction {
  protected override names(): string[] {
    return [];
  }
}

export function outputLayoutsOf(signature: Parts['signature']): Callee['outputLayout'] {
  let layouts: (Layout | undefined)[] | undefined;
  const learn = (known: Signature | undefined) => (layouts = known?.outputs.map(fixedLayout));
  if (signature instanceof Promise) void signature.then(learn);
  else learn(signature);
  return (position) => layouts?.[position];
}

/** A call that changes variables is an update, and so goes ahead only if its step has succeeded so far. */
export function sendCall(
  owner: Owner,
  callee: Callee,
  operands: readonly Operand[] | Readonly<Record<string, Operand>>,
  device?: string,
): { command: Outgoing<'call'>; outputs: Tensor[] } {
  const { connection, group } = owner;
  const writer = new OperandWriter(connection);
  const written = Object.entries(operands).map(([name, operand]) => [name, writer.write(operand)] as const);
  const names = Array.from({ length: callee.outputCount }, () => connection.freshName());
  const command: Outgoing<'call'> = {
    type: 'call',
    function: callee.name,
    inputs: Array.isArray(operands) ? written.map(([, operand]) => operand) : Object.fromEntries(written),
    outputs: names,
    device,
  };
  if (callee.updates.length > 0) connection.update(command, callee.updates, [group, ...writer.groups], group);
  else connection.send(command, group);
  writer.finish();
  return { command, outputs: names.map((name, at) => new Tensor(name, owner, () => callee.outputLayout(at))) };
}
