import type { NodeProto } from 'onnx-buf';
import type { Port } from '../../protocol/ports.js';
import type { Differentiable } from '../autodiff/tape.js';
import type { EagerEmitter } from '../emitter.js';
import type { Handle } from '../handle.js';
import { branchName, branchOf, valuesRead } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { opsetsFor } from '../onnx/opsets.js';
import { modelOf, nodeProto, portToProto } from '../onnx/protos.js';
import { asBody, graphAttribute, modelAround, numbered } from './bodies.js';
import { Callee } from './callee.js';
import { derivativeOf } from './derivative.js';
import { Model } from './model.js';

/** The gradient of an If node is an If between its branches' backward passes. Its inputs are all that the node reads. */
export class Branches implements Differentiable {
  constructor(
    private readonly node: NodeProto,
    private readonly outputs: readonly (Handle | null)[],
  ) {}

  inputsBehind(): boolean[] {
    return valuesRead(this.node).map(() => true);
  }

  async backward(
    emitter: EagerEmitter,
    inputs: readonly Handle[],
    wanted: readonly boolean[],
    cotangents: readonly (Handle | undefined)[],
  ): Promise<(Handle | undefined)[]> {
    if (!wanted.includes(true)) return [];
    const fed = [...inputs, ...cotangents.filter((cotangent) => cotangent !== undefined)];
    const names = numbered('operand', fed.length);
    const request = { wanted, given: cotangents.map(Boolean), complete: true };
    const attribute = [];
    for (const condition of [true, false]) {
      const name = branchName(condition);
      const { model } = await derivativeOf(emitter, this.#modelOf(condition, inputs), inputs, request);
      attribute.push(graphAttribute(name, asBody(model!, name, names)));
    }
    const dtypes = inputs.filter((_, position) => wanted[position]).map(({ dtype }) => dtype);
    const node = nodeProto('If', [names[0]!], numbered('gradient', dtypes.length), { name: this.node.name, attribute });
    const ports = fed.map(({ dtype }, position) => ({ name: names[position]!, dtype }));
    const gradients = emitter.call(new Callee(modelAround(node, ports, dtypes), 'the gradient of If'), fed);
    return wanted.map((isWanted) => (isWanted ? gradients.shift() : undefined));
  }

  #modelOf(condition: boolean, inputs: readonly Handle[]): Model {
    const branch = branchOf(this.node, condition);
    const input = valuesRead(this.node).map((name, position): Port => ({ name, dtype: inputs[position]!.dtype }));
    const output = branch.output.map(({ name }, position): Port => ({
      name,
      dtype: this.outputs[position]?.dtype ?? 'float32',
    }));
    const graph = changed(branch, { input: input.map(portToProto), output: output.map(portToProto) });
    return new Model(modelOf(graph, opsetsFor(graph.node)), false);
  }
}
