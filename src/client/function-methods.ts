/** A scope's methods that make and call functions. */
import { invalid, quote } from '../protocol/errors.js';
import type { Connection, Outgoing } from './connection.js';
import { GraphFunction, PublishedFunction, sendCall, type Signature } from './function.js';
import type { Placement } from './generated/operators.js';
import type { Layout } from './layout.js';
import { OperandWriter, type Operand } from './operands.js';
import { WithOperators, type OpOptions } from './operator-methods.js';
import { apart } from './receipts.js';
import { Recording, refusePromise } from './recording.js';
import type { Owner } from './resource.js';
import type { Scope } from './scope.js';
import { Tensor } from './tensor.js';
import { isPlain, type Tree } from './trees.js';
import { Variable } from './variable.js';

export interface ImportOptions {
  /** Makes a variable of each trainable weight. Otherwise all weights are constants. */
  variables?: boolean;
  /** The names or globs of the weights to make variables of. By default it is every float weight that has a gradient. */
  trainable?: readonly string[];
}

export interface CutOptions {
  outputs: readonly string[];
  /** By default the function's own. */
  inputs?: readonly string[];
}

export interface LoopOptions extends Placement {
  /** The most iterations to run. */
  count?: Operand;
  /** Whether to run the first. The body decides about the others. Left out, the body's decisions are ignored. */
  condition?: Operand;
}

export interface ScanOptions extends Placement {
  scan_input_axes?: readonly number[];
  scan_input_directions?: readonly number[];
  scan_output_axes?: readonly number[];
  scan_output_directions?: readonly number[];
}

type ListOrNamed<Item> = readonly Item[] | Readonly<Record<string, Item>>;

interface Call {
  (callee: GraphFunction, inputs: readonly Operand[], options?: Placement): Tensor[];
  (callee: GraphFunction, inputs: Readonly<Record<string, Operand>>, options?: Placement): Record<string, Tensor>;
}

export abstract class WithFunctions extends WithOperators {
  abstract readonly device: string | undefined;
  abstract readonly on: (device: string | null) => Scope;
  abstract readonly op: (
    op: string,
    operands: readonly (Operand | undefined)[],
    attributes: Record<string, unknown>,
    options: OpOptions,
  ) => Tensor[];
  /** @internal */
  abstract get owner(): Owner;

  /** Loads an ONNX model, from its bytes or from a `uri` on the server. */
  readonly importFunction = async (
    source: Uint8Array | ArrayBuffer | { uri: string },
    { trainable, variables = trainable !== undefined }: ImportOptions = {},
  ): Promise<GraphFunction> => {
    if (typeof source !== 'object') throw invalid('importFunction takes the bytes of a model, or { uri }.');
    const { connection } = this.owner;
    const writer = new OperandWriter(connection);
    const name = connection.freshName();
    const prefix = `${name}.`;
    if (variables) connection.issueReceipts();
    const importing = this.#define({
      type: 'function.import',
      name,
      ...('uri' in source
        ? { uri: source.uri }
        : { bytes: writer.bytes(ArrayBuffer.isView(source) ? source : new Uint8Array(source)) }),
      variables: variables ? prefix : undefined,
      device: variables ? this.device : undefined,
      trainable: trainable && [...trainable],
    });
    writer.finish();
    const signature = await importing;
    const owner = this.#ownerOf(connection, [name, ...signature.variables]);
    const weights = signature.variables.map(
      (each) => [each.slice(prefix.length), new Variable(each, owner, undefined)] as const,
    );
    return new GraphFunction(owner, { ...partsOf(name, signature), variables: Object.fromEntries(weights) });
  };

  /** Finds one of the tenant's functions. Each call runs whichever function has the name by then. */
  readonly findFunction = async (name: string): Promise<GraphFunction> => {
    const signature = await this.#define({ type: 'function.describe', name });
    // What replaces it may give other shapes, so these are not kept.
    return new PublishedFunction(this.owner, { ...partsOf(name, signature), signature: undefined });
  };

  /** Makes a function of a part of another, between the values that are named. The two share their variables. */
  readonly cut = async (whole: GraphFunction, { outputs, inputs }: CutOptions): Promise<GraphFunction> => {
    const { connection } = this.owner;
    checked(whole).useIn(connection);
    const name = connection.freshName();
    const ends = { outputs: [...outputs], inputs: inputs && [...inputs] };
    const signature = await this.#define({ type: 'function.cut', from: whole.name, name, ...ends });
    const used = new Set(signature.variables);
    const variables = Object.entries(whole.variables).filter(([, variable]) => used.has(variable.name));
    return new GraphFunction(this.#ownerOf(connection, [name]), {
      ...partsOf(name, signature),
      variables: Object.fromEntries(variables),
    });
  };

  /** Makes a function of what `body` does. Inputs and outputs are lists, or objects whose keys become their names. */
  readonly trace = <const Inputs extends ListOrNamed<Layout>>(
    inputs: Inputs,
    body: (scope: Scope, inputs: { -readonly [Key in keyof Inputs]: Tensor }) => Tensor | ListOrNamed<Tensor> | void,
  ): GraphFunction => {
    const { owner } = this;
    const { connection } = owner;
    const layouts = structuredClone(Object.values<Layout>(inputs));
    const inputNames = Object.keys(inputs).map((key) => (Array.isArray(inputs) ? connection.freshName() : key));
    const recording = Recording.of(connection, inputNames, () =>
      // The device is the call's to give.
      this.on(null).scope((scope) => {
        const given = Array.isArray(inputs)
          ? inputNames.map((name) => new Tensor(name, scope.owner))
          : Object.fromEntries(inputNames.map((name) => [name, namedInput(scope.owner, name)]));
        return nameOutputs(scope.owner, inputNames, body(scope, given as never));
      }),
    );

    const name = connection.freshName();
    let signature: Promise<Signature | undefined> | undefined;
    if (connection.recording) recording.traceInside(name, layouts);
    else signature = new Promise((resolve) => connection.inTurn(() => resolve(recording.trace(name, layouts))));
    recording.discard();
    return new GraphFunction(owner, {
      name,
      outputNames: recording.outputs,
      signature,
      updates: [...recording.updates],
    });
  };

  /** Inputs in a list give outputs in a list, and inputs by name give outputs by name. */
  readonly call = ((callee: GraphFunction, inputs: ListOrNamed<Operand>, { device = this.device }: Placement = {}) => {
    if (!isPlain(inputs)) throw invalid("call takes a function's inputs in an array, or in an object by name.");
    checked(callee).useIn(this.owner.connection);
    const { outputs } = sendCall(this.owner, callee.callee, inputs, device);
    return Array.isArray(inputs)
      ? outputs
      : Object.fromEntries(callee.outputNames.map((name, at) => [name, outputs[at]]));
  }) as Call;

  /** ONNX's `If`: calls one of two functions with the operands. */
  readonly branch = (
    condition: Operand,
    whenTrue: GraphFunction,
    whenFalse: GraphFunction,
    operands: readonly Operand[] = [],
    { device }: Placement = {},
  ): Tensor[] => {
    const branches = { then_branch: whenTrue, else_branch: checked(whenFalse) };
    return this.op('If', [condition, ...operands], branches, { outputs: checked(whenTrue).outputNames.length, device });
  };

  /**
   * ONNX's `Loop`. The body takes the iteration's number, the condition and the carried values. It gives the next
   * condition, the next carried values, and then any values to stack. The result is the last two of these.
   */
  readonly loop = (body: GraphFunction, carried: readonly Operand[], options: LoopOptions): Tensor[] => {
    const { count, condition, device } = options;
    return this.op(
      'Loop',
      [count, condition, ...carried],
      { body },
      { outputs: checked(body).outputNames.length - 1, device },
    );
  };

  /** ONNX's `Scan`. The body takes the states and one row of each sequence, and gives the next states and rows to stack. */
  readonly scan = (
    body: GraphFunction,
    states: readonly Operand[],
    sequences: readonly Operand[],
    { device, ...axes }: ScanOptions = {},
  ): Tensor[] => {
    const attributes = { body, num_scan_inputs: sequences.length, ...axes };
    return this.op('Scan', [...states, ...sequences], attributes, {
      outputs: checked(body).outputNames.length,
      device,
    });
  };

  /** Each goes in a list of its own, so that a bad model aborts no other work. */
  #define(command: Outgoing<'function.import' | 'function.describe' | 'function.cut'>): Promise<Signature> {
    return this.owner.connection.request(command, apart());
  }

  /** If the scope has ended while the server made these names, nothing else would free them. */
  #ownerOf(connection: Connection, names: readonly string[]): Owner {
    try {
      return this.owner;
    } catch (error) {
      for (const name of names) connection.release(name);
      throw error;
    }
  }
}

function checked(given: GraphFunction): GraphFunction {
  if (given instanceof GraphFunction) return given;
  throw invalid(
    'A function is needed here: one from trace(), or an awaited importFunction(), findFunction() or cut().',
  );
}

function partsOf(name: string, signature: Signature) {
  return { name, signature, outputNames: signature.outputs.map((output) => output.name) };
}

/** The body gets it under a fresh name, which no input of a trace inside this one can hide. */
function namedInput(owner: Owner, input: string): Tensor {
  const name = owner.connection.freshName();
  owner.connection.send({ type: 'put', name, value: input }, owner.group);
  return new Tensor(name, owner);
}

function nameOutputs(
  { connection, group }: Owner,
  inputNames: readonly string[],
  returned: Tree<Tensor> | void = [],
): string[] {
  refusePromise(returned);
  const outputs = returned instanceof Tensor ? [returned] : returned;
  if (!isPlain(outputs) || !Object.values(outputs).every((output) => output instanceof Tensor))
    throw invalid('A traced function returns a tensor, or an array or an object of tensors.');
  return Object.entries(outputs as Record<string, Tensor>).map(([key, output]) => {
    output.useIn(connection);
    if (Array.isArray(outputs)) return output.name;
    if (inputNames.includes(key)) throw invalid(`trace: an input and an output cannot both be named ${quote(key)}.`);
    connection.send({ type: 'put', name: key, value: output.name }, group);
    return key;
  });
}
