import type { Port } from '../../protocol/ports.js';
import type { Handle } from '../handle.js';
import type { Variable } from '../variables/variable.js';
import type { Model } from './model.js';

/** Something from outside a function: a tensor's value, or a variable, which is read on each call. */
export type Capture = { readonly resource: Handle } | { readonly resource: Variable; readonly name: string };
export type VariableCapture = Extract<Capture, { name: string }>;

/**
 * A model's inputs are the declared ones, the captures, and then a key if it draws random numbers. Its outputs are the
 * declared ones, and then a new value for each variable in `updates`.
 */
export interface Callable {
  readonly model: Model;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly captures: readonly Capture[];
  readonly updates: readonly VariableCapture[];
  readonly draws: boolean;
  /** Whether sizes of one name must be equal, as a traced graph assumes. Exporters use one name for unrelated sizes. */
  readonly sizesAreLinked: boolean;
}

export const isVariable = (capture: Capture): capture is VariableCapture => 'name' in capture;

/** A function that keeps its captures alive. Whoever makes one owns its first reference. */
export class GraphFunction implements Callable {
  static readonly noun = 'a function';
  readonly model: Model;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly captures: readonly Capture[];
  readonly updates: readonly VariableCapture[];
  readonly draws: boolean;
  readonly sizesAreLinked: boolean;
  onFreed: (() => void) | undefined;
  #references = 1;

  /** `source` is a model's file, when that is just what an export should give. */
  constructor(
    callable: Callable,
    readonly source?: Uint8Array,
  ) {
    this.model = callable.model;
    this.inputs = callable.inputs;
    this.outputs = callable.outputs;
    this.captures = callable.captures;
    this.updates = callable.updates;
    this.draws = callable.draws;
    this.sizesAreLinked = callable.sizesAreLinked;
    for (const { resource } of this.captures) resource.claim();
  }

  get variableNames(): string[] {
    return this.captures.filter(isVariable).map(({ name }) => name);
  }

  claim(): this {
    this.#references++;
    return this;
  }

  release(): void {
    if (--this.#references > 0) return;
    for (const { resource } of this.captures) resource.release();
    this.model.unload();
    this.onFreed?.();
  }
}
