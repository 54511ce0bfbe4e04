import type { Dtype } from '../../protocol/dtypes.js';
import { EagerError } from '../../protocol/errors.js';
import type { Shape } from '../../protocol/tensor.js';
import type { Device } from '../devices/device.js';
import { Handle, type Summary } from '../handle.js';
import { unknownShared } from '../shared-objects.js';
import type { Task } from '../task.js';
import type { SharedValue } from './shared.js';

/** null is a size that may change. */
export type DeclaredShape = readonly (number | null)[];

export function fits(shape: Shape, declared: DeclaredShape): boolean {
  return shape.length === declared.length && declared.every((size, axis) => size === null || size === shape[axis]);
}

/** A name for a value that changes. Each value is an immutable tensor, so a read is a snapshot. */
export abstract class Variable {
  static readonly noun = 'a variable';
  abstract readonly dtype: Dtype;
  /** Unknown only while the first value is, when no shape was declared. */
  abstract readonly declared: DeclaredShape | undefined;
  /** What a tape knows it by: two names that are attached to one shared variable have the same. */
  abstract readonly identity: object;
  abstract readonly summary: Summary;
  readonly #identities: object[] = [];

  /** What a tape knows each component of its values by. */
  identityOf(component: number): object {
    return component === 0 ? this.identity : (this.#identities[component] ??= {});
  }

  /** The caller claims the result. */
  abstract read(task: Task): Handle;
  /** Another reference, for a function that uses it. */
  abstract claim(): this;
  abstract release(): void;
}

/** Its bytes never leave the device. */
export class PrivateVariable extends Variable {
  readonly dtype: Dtype;
  readonly identity: object = this;
  /** The value that stands, and then those whose assignments are accepted but may yet be taken back. */
  readonly #values: Handle[];
  #references = 1;

  constructor(
    private readonly first: Handle,
    private readonly givenShape?: DeclaredShape,
  ) {
    super();
    this.dtype = first.dtype;
    this.#values = [first.claim()];
  }

  get declared(): DeclaredShape | undefined {
    return this.givenShape ?? this.first.shape;
  }

  get summary(): Summary {
    return this.read();
  }

  get abandoned(): boolean {
    return this.read().abandoned;
  }

  read(): Handle {
    const value = this.#values.at(-1);
    if (value) return value;
    throw new EagerError('NOT_FOUND', 'A variable was released while the command was waiting.');
  }

  /** `value` must be a tensor of its own, or a tape would take its other uses for reads of the variable. */
  assign(task: Task, value: Handle): void {
    const values = this.#values;
    const previous = values.at(-1);
    if (previous) values.push(value.claim());
    previous?.markLeaving(true);
    const drop = (start: number, count: number): void => {
      previous?.markLeaving(false);
      if (start >= 0) for (const dropped of values.splice(start, count)) dropped.release();
    };
    task.recordEffect({
      commit: () => drop(0, values.indexOf(value)),
      undo: () => drop(values.indexOf(value), 1),
    });
  }

  claim(): this {
    this.#references++;
    return this;
  }

  release(): void {
    if (--this.#references === 0) for (const value of this.#values.splice(0)) value.release();
  }
}

/** One that came from a checkpoint, which does not say where it belongs. An optimiser moves such state to its weight. */
export class RestoredVariable extends PrivateVariable {}

/** A session's name for a shared value. */
export class SharedVariable extends Variable {
  readonly dtype: Dtype;
  readonly declared: DeclaredShape;

  constructor(
    readonly identity: SharedValue,
    readonly device: Device,
  ) {
    super();
    this.dtype = identity.layout.dtype;
    this.declared = identity.declared;
  }

  get value(): SharedValue {
    if (this.identity.deleted) throw unknownShared('variable', this.identity.name);
    return this.identity;
  }

  get summary(): Summary {
    const { layout, byteLength } = this.value;
    return {
      dtype: this.dtype,
      shape: layout.shape,
      dimensions: layout.shape,
      place: this.device,
      byteLength,
      state: 'ready',
      failure: undefined,
    };
  }

  read(): Handle {
    const { value, device } = this;
    // Tapes know a value by its handle, so each version has only one at a time.
    const current = value.handles.get(device);
    if (current?.referenced && !current.failure) return current;
    const handle = new Handle(this.dtype, device);
    handle.shared = value;
    value.handles.set(device, handle);
    device.recall!(value, handle.id);
    handle.dispatched();
    const { layout, byteLength } = value;
    const inHostMemory = device.keepsInHostMemory?.(this.dtype, byteLength);
    handle.resolve({ shape: layout.shape, byteLength, inHostMemory }, { borrowed: true });
    return handle;
  }

  /** The value outlives its names. */
  claim(): this {
    return this;
  }

  release(): void {}
}
