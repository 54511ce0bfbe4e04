/** The update rules run on the server. This only names the variables and their state. */
import type { Command } from '../protocol/commands.js';
import { invalid } from '../protocol/errors.js';
import { OperandWriter, type Operand } from './operands.js';
import { notWhileTracing } from './recording.js';
import { Resource, type Owner } from './resource.js';
import { alongLeaves, leavesOf, mapLeaves, type Like, type Tree } from './trees.js';
import { Variable } from './variable.js';

type Kind = Command<'optimizer.step'>['kind'];

interface OptimizerOptions {
  /** A number, or a scalar tensor or variable. */
  learningRate: Operand;
  /** By default 0, and 0.01 for `adamw`. */
  weightDecay?: number;
  /** Scales the gradients down, when their joint norm is above this. */
  clipNorm?: number;
  /** A prefix for the names of its state. Optimisers of shared variables that have the same prefix share their state. */
  state?: string;
}

export interface SgdOptions extends OptimizerOptions {
  momentum?: number;
  nesterov?: boolean;
}

export interface AdamOptions extends OptimizerOptions {
  beta1?: number;
  beta2?: number;
  epsilon?: number;
}

const adamSlots = ['step', 'mean', 'variance'];
const slots: Record<Kind, readonly string[]> = { sgd: ['momentum'], adam: adamSlots, adamw: adamSlots };

/** Releasing it frees its state, but for that of shared variables, which is shared too. */
export class Optimizer<Variables extends Tree<Variable>> extends Resource {
  readonly #kind: Kind;
  readonly #structure: Tree<Variable>;
  readonly #variables: readonly Variable[];
  readonly #options: OptimizerOptions & { state: string };

  /** @internal */
  constructor(owner: Owner, kind: Kind, variables: Variables, options: SgdOptions | AdamOptions) {
    const leaves = leavesOf(variables);
    if (!leaves.every((leaf) => leaf instanceof Variable)) throw invalid(`${kind}: only variables can be trained.`);
    if (owner.connection.recording) throw notWhileTracing('make an optimiser');
    super(owner);
    this.#kind = kind;
    this.#structure = mapLeaves(variables, (leaf) => leaf) as Tree<Variable>;
    this.#variables = leaves;
    // Sessions that train one shared model must agree on the prefix. Any other optimiser's state is its own.
    const isShared = leaves.some(({ shared }) => shared !== undefined);
    this.#options = { ...options, state: options.state ?? `${isShared ? kind : owner.connection.freshName()}.` };
  }

  /** Updates all the variables or none. The gradients have their structure, and a null leaves its variable alone. */
  step(given: Like<Variables, Operand | null>, { learningRate }: { learningRate?: Operand } = {}): void {
    const { connection, group } = this.owner;
    for (const resource of [this, ...this.#variables]) resource.useIn(connection);
    const writer = new OperandWriter(connection);
    const variables = this.#variables.map(({ name }) => name);
    const gradients = alongLeaves(this.#structure, given, 'gradients').map((each) => writer.write(each as Operand));
    const rate = writer.write(learningRate ?? this.#options.learningRate);
    connection.update(
      { ...this.#options, type: 'optimizer.step', kind: this.#kind, variables, gradients, learningRate: rate },
      variables,
      writer.groups,
      group,
    );
    writer.finish();
  }

  protected get noun(): string {
    return 'optimiser';
  }

  protected names(): string[] {
    const { state } = this.#options;
    return this.#variables.flatMap(({ name, shared }) =>
      slots[this.#kind].map((slot) => `${state}${shared ?? name}.${slot}`),
    );
  }
}
