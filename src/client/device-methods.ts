/** A scope's methods that move tensors between devices. */
import { invalid } from '../protocol/errors.js';
import { maximumCustomDevices } from '../protocol/limits.js';
import { WithFunctions } from './function-methods.js';
import type { Placement } from './generated/operators.js';
import type { Layout } from './layout.js';
import { OperandWriter, type Operand } from './operands.js';
import { notWhileTracing } from './recording.js';
import { Tensor } from './tensor.js';

export abstract class WithDevices extends WithFunctions {
  /** Makes a tensor of its own on `device`. Gradients flow back across it. */
  readonly copy = (tensor: Tensor, device: string): Tensor => {
    if (typeof device !== 'string') throw invalid('copy takes a tensor and the name of a device, such as "CPU:1".');
    const { connection, group } = this.owner;
    const name = connection.freshName();
    connection.send({ type: 'copy', from: this.#nameOf(tensor, 'copy'), name, device }, group);
    return new Tensor(name, this.owner, tensor.layout);
  };

  /**
   * On a parallel device, makes a tensor of a value for each component. With no device, it takes one tensor from each
   * of several devices, and an op on any of those gets its own.
   */
  readonly pack = (components: readonly Operand[], { device = this.device }: Placement = {}): Tensor => {
    const { connection, group } = this.owner;
    if (connection.recording) throw notWhileTracing('pack tensors');
    if (!Array.isArray(components)) throw invalid('pack takes an array, with a value for each device.');
    const writer = new OperandWriter(connection);
    const inputs = components.map((component: Operand) => writer.write(component));
    const name = connection.freshName();
    connection.send({ type: 'pack', name, inputs, device }, group);
    writer.finish();
    const layouts = components.map((component) => (component instanceof Tensor ? component.layout : undefined));
    return new Tensor(name, this.owner, () => commonLayout(layouts.map((layout) => layout?.())));
  };

  /** Gives the components of a packed or parallel tensor. Only by waiting could the client tell their `count`. */
  readonly unpack = (tensor: Tensor, count: number): Tensor[] => {
    const { connection, group } = this.owner;
    if (connection.recording) throw notWhileTracing('unpack a tensor');
    if (!Number.isInteger(count) || count < 1 || count > maximumCustomDevices)
      throw invalid(`unpack takes a tensor and the number of its components, from 1 to ${maximumCustomDevices}.`);
    const outputs = Array.from({ length: count }, () => connection.freshName());
    connection.send({ type: 'unpack', from: this.#nameOf(tensor, 'unpack'), outputs }, group);
    return outputs.map((name) => new Tensor(name, this.owner));
  };

  #nameOf(tensor: Tensor, method: string): string {
    if (!(tensor instanceof Tensor)) throw invalid(`${method} takes a tensor. Make one of values with tensor().`);
    tensor.useIn(this.owner.connection);
    return tensor.name;
  }
}

function commonLayout([first, ...others]: readonly (Layout | undefined)[]): Layout | undefined {
  const isSame = (other: Layout | undefined) =>
    other && other.dtype === first?.dtype && other.shape.join() === first.shape.join();
  return others.every(isSame) ? first : undefined;
}
