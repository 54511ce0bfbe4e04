/** Shared variables' values. They live in the server, and so outlive any session and any engine. */
import type { Limits } from '../../protocol/limits.js';
import { byteLengthOf, checkByteLength, type HostTensor, type Shape } from '../../protocol/tensor.js';
import type { Device } from '../devices/device.js';
import type { Handle } from '../handle.js';
import { SharedObjects, unknownShared } from '../shared-objects.js';
import { Quota } from '../quota.js';
import { applyPatch, type Patch } from './patch.js';
import type { DeclaredShape } from './variable.js';

/** An engine that is further behind than this many patches, or than the value is large, gets the whole value again. */
const patchesKept = 1024;

let valueCount = 0;

export class SharedValue {
  readonly number = ++valueCount;
  version = 0;
  deleted = false;
  byteLength: number;
  /** Whatever has a copy, and should drop it when the variable is deleted. */
  readonly caches = new Set<{ forget(value: SharedValue): void }>();
  /** This version, on the devices that have read it. */
  handles = new WeakMap<Device, Handle>();
  /** The optimisers' state for it, which is deleted with it. */
  readonly dependents = new Set<SharedValue>();

  #tensor: HostTensor;
  /** The patches that led to this version, oldest first. */
  #patches: Patch[] = [];
  #patchBytes = 0;
  #lent = false;
  #lastInLine: Promise<void> = Promise.resolve();

  constructor(
    readonly name: string,
    readonly declared: DeclaredShape,
    tensor: HostTensor,
  ) {
    this.#tensor = tensor;
    this.byteLength = byteLengthOf(tensor);
  }

  get layout(): Omit<HostTensor, 'data'> {
    return this.#tensor;
  }

  /** The current value, whose bytes then never change. */
  lend(): HostTensor {
    this.#lent = true;
    return this.#tensor;
  }

  patchesSince(version: number | undefined): readonly Patch[] | undefined {
    const behind = this.version - (version ?? -Infinity);
    return behind <= this.#patches.length ? this.#patches.slice(this.#patches.length - behind) : undefined;
  }

  /** Takes a place in the line for the lock. `unlock` gives the place up, whether or not its turn has come. */
  queueForLock(): { turn: Promise<void>; unlock: () => void } {
    const turn = this.#lastInLine;
    let unlock!: () => void;
    const unlocked = new Promise<void>((resolve) => (unlock = resolve));
    this.#lastInLine = turn.then(() => unlocked);
    return { turn, unlock };
  }

  sizeAfter(change: HostTensor | Patch): { shape: Shape; byteLength: number } {
    if ('data' in change) return { shape: change.shape, byteLength: byteLengthOf(change) };
    const { shape, dtype } = this.#tensor;
    // New strings may be longer than the ones that they replace.
    const added = change.rows && dtype !== 'string' ? 0 : byteLengthOf(change.values);
    return {
      shape: change.rows ? shape : shape.with(0, shape[0]! + change.values.shape[0]!),
      byteLength: this.byteLength + added,
    };
  }

  update(change: HostTensor | Patch): void {
    this.version++;
    this.handles = new WeakMap();
    if ('data' in change) {
      this.#tensor = change;
      this.#patches = [];
      this.#patchBytes = 0;
      this.#lent = false;
      this.byteLength = byteLengthOf(change);
      return;
    }
    this.#tensor = applyPatch(this.#tensor, change, !this.#lent);
    this.byteLength = byteLengthOf(this.#tensor);
    if (change.rows) this.#lent = false;
    this.#patches.push(change);
    this.#patchBytes += byteLengthOf(change.values);
    while (this.#patches.length > patchesKept || this.#patchBytes > this.byteLength) {
      this.#patchBytes -= byteLengthOf(this.#patches.shift()!.values);
    }
  }
}

/** A tenant's shared variables, by name. */
export class SharedVariables extends SharedObjects<SharedValue> {
  readonly #quota: Quota;

  constructor(limits: Limits, tenant: Quota) {
    super('variable', limits);
    this.#quota = new Quota(limits.sharedBytes, 'Shared variables', '--max-shared-bytes', tenant);
  }

  /** Takes `tensor` over. */
  create(name: string, declared: DeclaredShape, tensor: HostTensor): SharedValue {
    const value = new SharedValue(name, declared, tensor);
    checkByteLength(tensor.dtype, tensor.shape, value.byteLength, this.limits.tensorBytes);
    this.#checkRoom(value.byteLength);
    this.add(value);
    this.#quota.add(value.byteLength);
    return value;
  }

  /** Makes all of the changes or none, in one go, so that nobody sees half. It takes their tensors over. */
  update(changes: ReadonlyMap<SharedValue, HostTensor | Patch>): void {
    let growth = 0;
    for (const [value, change] of changes) {
      if (value.deleted) throw unknownShared('variable', value.name);
      const { shape, byteLength } = value.sizeAfter(change);
      checkByteLength(value.layout.dtype, shape, byteLength, this.limits.tensorBytes);
      growth += byteLength - value.byteLength;
      this.#checkRoom(growth);
    }
    for (const [value, change] of changes) {
      this.#quota.add(-value.byteLength);
      value.update(change);
      this.#quota.add(value.byteLength);
    }
  }

  delete(name: string): void {
    const value = this.take(name);
    this.#quota.add(-value.byteLength);
    value.deleted = true;
    for (const cache of value.caches) cache.forget(value);
    for (const dependent of value.dependents) if (!dependent.deleted) this.delete(dependent.name);
  }

  #checkRoom(growth: number): void {
    if (growth > 0) this.#quota.check(growth);
  }
}
