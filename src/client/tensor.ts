import type { Result } from '../protocol/commands.js';
import { invalid } from '../protocol/errors.js';
import { formatShape, viewAs, type HostTensor, type Shape } from '../protocol/tensor.js';
import { elementsOf } from '../protocol/values.js';
import type { Connection } from './connection.js';

export type Element = number | bigint | boolean | string;
export type Nested<Item> = Item | readonly Nested<Item>[];

/** What holds a tensor, and frees it when it ends. */
export interface Owner {
  readonly connection: Connection;
  readonly tensors: Set<Tensor>;
  /** Commands of one group may share a list. */
  readonly group: unknown;
}

/** A tensor on the server. It exists from the moment its op is called; only reading it waits. */
export class Tensor {
  #owner: Owner | undefined;

  /** @internal */
  constructor(
    readonly name: string,
    owner: Owner,
  ) {
    this.moveTo(owner);
  }

  /** The values in a typed array. float16 comes as its raw bits, and bool as bytes. */
  async read(): Promise<HostTensor> {
    const { dtype, shape, data, bytes } = await this.#ask('read', { encoding: 'bytes' });
    return { dtype, shape, data: dtype === 'string' ? (data as string[]) : viewAs(dtype, bytes!) };
  }

  /** The values as nested arrays. 64-bit integers are bigints. */
  async toArray(): Promise<Nested<Element>> {
    const tensor = await this.read();
    return nest(elementsOf(tensor), tensor.shape);
  }

  /** The value of a tensor that has just one. */
  async item(): Promise<Element> {
    const tensor = await this.read();
    if (tensor.data.length !== 1)
      throw invalid(`item() needs one element, but the shape is ${formatShape(tensor.shape)}.`);
    return elementsOf(tensor)[0]!;
  }

  describe(): Promise<Result<'describe'>> {
    return this.#ask('describe', {});
  }

  /** Ops that were already called still get their input. Releasing twice does nothing. */
  release(): void {
    this.#owner?.connection.release(this.name);
    this.#owner?.tensors.delete(this);
    this.#owner = undefined;
  }

  [Symbol.dispose](): void {
    this.release();
  }

  /** @internal */
  get owner(): Owner {
    if (!this.#owner)
      throw invalid('This tensor was released, or its scope has ended. Return it from the scope to keep it.');
    return this.#owner;
  }

  /** @internal */
  moveTo(owner: Owner): void {
    this.#owner?.tensors.delete(this);
    this.#owner = owner;
    owner.tensors.add(this);
  }

  async #ask<Type extends 'read' | 'describe'>(type: Type, fields: object): Promise<Result<Type>> {
    const { connection, group } = this.owner;
    try {
      return (await connection.request({ type: type as 'read', name: this.name, ...fields }, group)) as Result<Type>;
    } catch (error) {
      throw connection.failureOf(this.name) ?? error;
    }
  }
}

function nest(elements: Element[], [size, ...inner]: Shape): Nested<Element> {
  if (size === undefined) return elements[0]!;
  if (inner.length === 0) return elements;
  const stride = elements.length / size;
  return Array.from({ length: size }, (_, row) => nest(elements.slice(row * stride, (row + 1) * stride), inner));
}
