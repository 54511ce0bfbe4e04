import type { Result } from '../protocol/commands.js';
import { invalid } from '../protocol/errors.js';
import { tensorFromOutput } from '../protocol/tensor-json.js';
import { formatShape, type HostTensor, type Shape } from '../protocol/tensor.js';
import { elementsOf } from '../protocol/values.js';
import type { Layout } from './layout.js';
import { Resource, type Owner } from './resource.js';

export type Element = number | bigint | boolean | string;
export type Nested<Item> = Item | readonly Nested<Item>[];

/** A tensor on the server. It exists from the moment its op is called; only reading it waits. */
export class Tensor extends Resource {
  /** @internal */
  constructor(
    readonly name: string,
    owner: Owner,
    /** @internal Its dtype and shape, when the client knows them without asking. */
    public layout?: () => Layout | undefined,
  ) {
    super(owner);
  }

  /** The values in a typed array. float16 comes as its raw bits, and bool as bytes. */
  async read(): Promise<HostTensor> {
    return tensorFromOutput(await this.#ask('read', { encoding: 'bytes' }));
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

  protected get noun(): string {
    return 'tensor';
  }

  protected names(): string[] {
    return [this.name];
  }

  async #ask<Type extends 'read' | 'describe'>(type: Type, fields: object): Promise<Result<Type>> {
    const { connection, group } = this.owner;
    let result;
    try {
      result = await connection.request({ type: type as 'read', name: this.name, ...fields }, group);
    } catch (error) {
      throw connection.takeFailure(this.name, group) ?? error;
    }
    const failure = connection.takeFailedUpdate(this.name, group);
    if (failure) throw failure;
    return result as Result<Type>;
  }
}

function nest(elements: Element[], [size, ...inner]: Shape): Nested<Element> {
  if (size === undefined) return elements[0]!;
  if (inner.length === 0) return elements;
  const stride = elements.length / size;
  return Array.from({ length: size }, (_, row) => nest(elements.slice(row * stride, (row + 1) * stride), inner));
}
