/** One node while it is being upgraded, with the nodes that are added around it. */
import type { AttributeProto, NodeProto } from 'onnx-buf';
import { EagerError, invalid, quote } from '../../protocol/errors.js';
import type { HostTensor } from '../../protocol/tensor.js';
import type { Attributes } from '../ops/graph.js';
import { int64Tensor } from '../ops/operands.js';
import { changed } from './messages.js';
import { attributesToProto, nodeProto } from './protos.js';

export class Draft {
  readonly node: NodeProto;
  readonly #before: NodeProto[] = [];
  readonly #after: NodeProto[] = [];
  /** Where `add` puts a node. */
  #added = this.#before;

  constructor(
    private readonly original: NodeProto,
    readonly opset: number,
    readonly freshName: () => string,
  ) {
    const { input, output, attribute } = original;
    this.node = changed(original, { input: [...input], output: [...output], attribute: [...attribute] });
  }

  input(position: number): string {
    const name = this.node.input[position];
    if (!name) throw invalid(`${this.#subject} lacks its input at position ${position}.`);
    return name;
  }

  /** Inputs that are skipped on the way there stay empty. */
  setInput(position: number, name: string): void {
    while (this.node.input.length < position) this.node.input.push('');
    this.node.input[position] = name;
  }

  attribute(name: string): AttributeProto | undefined {
    return this.node.attribute.find((attribute) => attribute.name === name);
  }

  /** Removes an attribute, and returns it. */
  take(name: string): AttributeProto | undefined {
    const attribute = this.attribute(name);
    this.node.attribute = this.node.attribute.filter((other) => other !== attribute);
    return attribute;
  }

  set(attributes: Attributes): void {
    for (const name of Object.keys(attributes)) this.take(name);
    this.node.attribute.push(...attributesToProto(this.node.opType, attributes));
  }

  /** Makes it a node of another operator, with none of its attributes. */
  become(opType: string, input: string[], attributes: Attributes = {}): void {
    Object.assign(this.node, { opType, input, attribute: attributesToProto(opType, attributes) });
  }

  /** Adds a node, and returns its output. */
  add(opType: string, inputs: readonly string[], attributes: Attributes = {}, output = this.freshName()): string {
    const [name, docString] = [`${this.original.name}/${output}`, this.original.docString];
    const attribute = attributesToProto(opType, attributes);
    this.#added.push(nodeProto(opType, inputs, [output], { name, docString, attribute }));
    return output;
  }

  constant(value: HostTensor): string {
    return this.add('Constant', [], { value });
  }

  integers(values: readonly (bigint | number)[], shape = [values.length]): string {
    return this.constant(int64Tensor(values, shape));
  }

  floats(values: readonly number[], shape = [values.length]): string {
    return this.constant({ dtype: 'float32', shape, data: Float32Array.from(values) });
  }

  /** A scalar of the first input's dtype, which is not known here. */
  scalar(value: number): string {
    return this.add('CastLike', [this.floats([value], []), this.original.input[0] ?? '']);
  }

  /** Passes an output through one more node, which takes over its name. */
  follow(position: number, opType: string, others: readonly string[], attributes: Attributes = {}): void {
    const [output, inner] = [this.node.output[position], this.freshName()];
    if (!output) return;
    this.node.output[position] = inner;
    this.#added = this.#after;
    this.add(opType, [inner, ...others], attributes, output);
    this.#added = this.#before;
  }

  unsupported(what: string): EagerError {
    const message = `${this.#subject} ${what}, which has no equal after opset ${this.opset}. The model can be called, but not traced or differentiated.`;
    return new EagerError('UNIMPLEMENTED', message);
  }

  finish(): NodeProto[] {
    const isSame = (field: 'input' | 'output' | 'attribute'): boolean =>
      this.node[field].length === this.original[field].length &&
      this.node[field].every((item, position) => item === this.original[field][position]);
    const isUntouched =
      this.node.opType === this.original.opType && isSame('input') && isSame('output') && isSame('attribute');
    return isUntouched ? [this.original] : [...this.#before, this.node, ...this.#after];
  }

  get #subject(): string {
    return `The ${this.original.opType} node ${quote(this.original.name)}`;
  }
}
