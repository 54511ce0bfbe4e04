/** Runs a JavaScript function as one call, by tracing it once for each signature. */
import { LRUCache } from 'lru-cache';
import type { Result } from '../protocol/commands.js';
import { EagerError, invalid } from '../protocol/errors.js';
import type { FixedData, Shape } from '../protocol/tensor.js';
import type { Connection } from './connection.js';
import { outputLayoutsOf, sendCall, type Callee } from './function.js';
import { isTensorData, parseArguments, parseResult, type Arguments, type Input } from './jit-arguments.js';
import type { Layout } from './layout.js';
import type { TensorData } from './operands.js';
import { Recording, refusePromise } from './recording.js';
import { Scope } from './scope.js';
import { Tensor } from './tensor.js';
import type { Tree } from './trees.js';
import type { Variable } from './variable.js';

export interface JitOptions {
  /**
   * Layouts for the arguments after the scope, in their structure. A size that is a name stands for any size, so one
   * trace serves them all. A tensor that is left out, or has null, is traced for each dtype and shape that it has.
   */
  inputs?: readonly Tree<Layout | null | undefined>[];
  /** How many signatures to keep in a session. The default is 32. */
  cacheSize?: number;
}

/** Where the function takes a tensor, its caller may give values. */
type Given<Taken> = Taken extends Variable
  ? Taken
  : Taken extends Tensor
    ? Tensor | TensorData | FixedData
    : Taken extends readonly unknown[] | Record<string, unknown>
      ? { readonly [Key in keyof Taken]: Given<Taken[Key]> }
      : Taken;

export interface Jitted<Parameters extends unknown[], Returned> extends Disposable {
  (scope: Scope, ...given: { [Key in keyof Parameters]: Given<Parameters[Key]> }): Returned;
  /** Frees its traces, and what they captured, in every session. A later call traces again. */
  release(): void;
}

type Body = (scope: Scope, ...given: unknown[]) => unknown;

/** The function is called as `body` is, with a scope first. `body` may not wait, and runs only when it is traced. */
export function jit<Parameters extends unknown[], Returned>(
  body: (scope: Scope, ...given: Parameters) => Returned,
  { inputs, cacheSize = 32 }: JitOptions = {},
): Jitted<Parameters, Returned> {
  const caches = new Map<Connection, Traces>();
  const tracesIn = (connection: Connection): Traces => {
    if (!caches.has(connection)) {
      for (const known of caches.keys()) if (known.isClosed) caches.delete(known);
      caches.set(connection, new Traces(connection, body as Body, cacheSize));
    }
    return caches.get(connection)!;
  };
  const call = (scope: Scope, ...given: unknown[]) => {
    if (!(scope instanceof Scope)) throw invalid('jit: the first argument is a scope, such as the session.');
    const { connection } = scope.owner;
    const parsed = parseArguments(given, inputs);
    const tensors = parsed.inputs.map((input) => tensorFor(scope, input));
    // Inside another trace, it is simply a part of that.
    if (connection.recording) return (body as Body)(scope, ...parsed.withInputs(tensors));
    try {
      return tracesIn(connection).call(scope, parsed, tensors);
    } finally {
      for (const [at, { operand }] of parsed.inputs.entries()) if (operand !== tensors[at]) tensors[at]!.release();
    }
  };
  const release = (): void => {
    for (const traces of caches.values()) traces.release();
    caches.clear();
  };
  return Object.assign(call, { release, [Symbol.dispose]: release }) as never;
}

/** What `body` did for some arguments, whatever the dtypes and shapes of their tensors. */
interface Run {
  readonly recording: Recording;
  readonly withOutputs: (tensors: readonly Tensor[]) => unknown;
}

type Trace = Pick<Callee, 'name' | 'outputLayout'>;

/** One function's traces in one session. They are made and found in the order that commands reach the server. */
class Traces {
  readonly #runs: LRUCache<string, Run>;
  readonly #traces: LRUCache<string, Trace>;

  constructor(
    private readonly connection: Connection,
    private readonly body: Body,
    max: number,
  ) {
    this.#runs = new LRUCache({ max, dispose: ({ recording }) => recording.discard() });
    this.#traces = new LRUCache({ max, dispose: ({ name }) => connection.release(name) });
  }

  call(scope: Scope, given: Arguments, tensors: readonly Tensor[]): unknown {
    const { connection } = this;
    const known = (tensor: Tensor, at: number) => given.inputs[at]!.declared ?? tensor.layout?.();
    const layouts = tensors.map(known);
    const isKnown = !connection.isHolding && layouts.every((layout) => layout !== undefined);
    const isNew = isKnown && !this.#traces.has(signatureOf(given, layouts));
    const run = (!isNew && this.#runs.get(given.key)) || this.#run(scope, given);

    // Until the trace is chosen, the call names a function that does not exist.
    let trace: Trace = { name: connection.freshName(), outputLayout: () => undefined };
    const send = () => {
      const { outputs, updates } = run.recording;
      const outputLayout = (position: number) => trace.outputLayout(position);
      const callee = { name: trace.name, outputCount: outputs.length, updates: [...updates], outputLayout };
      return sendCall(scope.owner, callee, tensors, scope.device);
    };
    if (isKnown) {
      if (isNew) connection.cut();
      trace = this.#traceFor(given, layouts, run);
      return run.withOutputs(send().outputs);
    }
    const { outputs } = connection.postpone(send, async ({ command }) => {
      try {
        await this.#learnLayouts(tensors.filter((tensor, at) => !known(tensor, at)));
        trace = this.#traceFor(given, tensors.map(known) as Layout[], run);
        command.function = trace.name;
      } catch (error) {
        connection.blame(trace.name, error as EagerError);
      }
    });
    return run.withOutputs(outputs);
  }

  release(): void {
    this.#runs.clear();
    this.connection.inTurn(() => this.#traces.clear());
  }

  #run(outer: Scope, given: Arguments): Run {
    const { connection } = this;
    const names = given.inputs.map(() => connection.freshName());
    let withOutputs!: Run['withOutputs'];
    const recording = Recording.of(connection, names, () =>
      // The device goes with each call, so one trace serves them all.
      outer.on(null).scope((scope) => {
        const returned = this.body(scope, ...given.withInputs(names.map((name) => new Tensor(name, scope.owner))));
        refusePromise(returned);
        const result = parseResult(returned);
        withOutputs = result.withOutputs;
        for (const output of result.outputs) output.useIn(connection);
        return result.outputs.map(({ name }) => name);
      }),
    );
    const run = { recording, withOutputs };
    this.#runs.set(given.key, run);
    return run;
  }

  #traceFor(given: Arguments, layouts: readonly Layout[], run: Run): Trace {
    const key = signatureOf(given, layouts);
    const found = this.#traces.get(key);
    if (found) return found;
    const name = this.connection.freshName();
    const signature = run.recording.trace(name, layouts);
    const trace = { name, outputLayout: outputLayoutsOf(signature) };
    this.#traces.set(key, trace);
    // What made it fail may pass, so the next call starts afresh.
    void signature.then((succeeded) => {
      if (succeeded) return;
      if (this.#traces.peek(key) === trace) this.#traces.delete(key);
      if (this.#runs.peek(given.key) === run) this.#runs.delete(given.key);
    });
    return trace;
  }

  async #learnLayouts(tensors: readonly Tensor[]): Promise<void> {
    if (tensors.length === 0) return;
    // An asynchronous executor would describe a tensor before it has a shape.
    const questions = tensors.map(({ name }) => ({ type: 'describe' as const, name }));
    const [, ...answers] = await this.connection.requestAhead<'sync' | 'describe'>([{ type: 'sync' }, ...questions]);
    for (const [at, tensor] of tensors.entries()) {
      const { dtype, shape, error } = answers[at] as Result<'describe'>;
      if (error) throw EagerError.fromBody(error);
      if (!shape)
        throw invalid(
          'jit: the components of an input differ in shape. Declare it in { inputs }, with a name for each size that varies.',
        );
      tensor.layout = () => ({ dtype, shape: shape as Shape });
    }
  }
}

function signatureOf({ key }: Arguments, layouts: readonly Layout[]): string {
  return key + JSON.stringify(layouts.map(({ dtype, shape }) => [dtype, shape]));
}

function tensorFor(scope: Scope, { operand, declared }: Input): Tensor {
  if (operand instanceof Tensor) {
    operand.useIn(scope.owner.connection);
    return operand;
  }
  if (isTensorData(operand)) return scope.tensor(operand.data, operand);
  return scope.tensor(operand, { dtype: declared?.dtype });
}
