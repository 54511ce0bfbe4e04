/** Checks the bodies of If, Loop and Scan against ONNX's conventions, and makes a function of each such node. */
import type { GraphProto, NodeProto } from 'onnx-buf';
import { exhausted, invalid, quote } from '../../protocol/errors.js';
import { stringifyJson } from '../../protocol/json-output.js';
import { maximumBodyNodes, maximumTraceDepth, maximumWeightBytes } from '../../protocol/limits.js';
import { formatDimensions, type Port } from '../../protocol/ports.js';
import { allNodes, branchName, subgraphsOf } from '../onnx/graphs.js';
import { attributesToProto, nodeProto } from '../onnx/protos.js';
import type { Attributes } from '../ops/graph.js';
import { asBody, carryingKey, graphAttribute, modelAround, numbered } from './bodies.js';
import { suits } from './call-shapes.js';
import type { Callable } from './function.js';
import type { Model } from './model.js';

export interface Body {
  readonly name: string;
  readonly body: Callable;
}

/** Operands after the condition go to both branches. */
export function conditional(first: Body, second: Body): Callable {
  for (const side of ['inputs', 'outputs'] as const) {
    const [one, other] = [first, second].map(({ body }) => `(${body[side].map(({ dtype }) => dtype).join(', ')})`);
    if (one !== other)
      throw invalid(
        `The branches must agree, but ${quote(first.name)} has the ${side} ${one} and ${quote(second.name)} has ${other}.`,
      );
  }
  const passed = first.body.inputs.map((port, position) => strictest(port, second.body.inputs[position]!, second.name));
  const inputs = [{ name: 'cond', dtype: 'bool' } as const, ...passed];
  return around([first, second], inputs, first.body.outputs, 'If', ({ operands, captures, key, results }) => {
    const [condition, ...rest] = operands;
    const attribute = [first, second].map(({ body }, index) => {
      const name = branchName(index === 0);
      return graphAttribute(name, asBody(body.model, name, [...rest, ...captures[index]!, key]));
    });
    return nodeProto('If', [condition!], results, { name: 'If', attribute });
  });
}

export function loop(given: Body, hasCount: boolean, hasCondition: boolean): Callable {
  const { name, body } = given;
  const [iteration, condition, ...states] = body.inputs;
  const [next, ...outputs] = body.outputs;
  if (iteration?.dtype !== 'int64' || condition?.dtype !== 'bool' || next?.dtype !== 'bool') {
    throw invalid(
      `The body ${quote(name)} must take (int64 iteration, bool condition, states…) and give (bool condition, states…, rows…).`,
    );
  }
  checkStates(name, states, outputs);
  const leading = [
    hasCount && ({ name: 'M', dtype: 'int64' } as const),
    hasCondition && ({ name: 'cond', dtype: 'bool' } as const),
  ];
  const inputs = [...leading.filter((port) => port !== false), ...states];
  const variant = `Loop ${hasCount} ${hasCondition}`;
  return around([given], inputs, outputs, variant, ({ operands, captures, key, results }) => {
    const rest = [...operands];
    const first = leading.map((port) => (port ? rest.shift()! : ''));
    const attribute = [graphAttribute('body', bodyWith(body, captures[0]!, 2, 1))];
    const [input, output] = withKey(key, rest, results);
    return nodeProto('Loop', [...first, ...input], output, { name: 'Loop', attribute });
  });
}

export function scan(given: Body, attributes: Attributes): Callable {
  const { name, body } = given;
  const settings = Object.fromEntries(Object.entries(attributes).filter(([setting]) => setting !== 'body'));
  const count = Number(settings.num_scan_inputs);
  const stateCount = body.inputs.length - count;
  if (count < 1 || stateCount < 0)
    throw invalid(`"num_scan_inputs" is ${count}, and the body ${quote(name)} takes ${body.inputs.length} inputs.`);
  const states = body.inputs.slice(0, stateCount);
  checkStates(name, states, body.outputs);
  const axes = settings.scan_input_axes as number[] | undefined;
  const scanned = body.inputs.slice(stateCount).map(({ shape, ...port }, position) => {
    const axis = Number(axes?.[position] ?? 0);
    return { ...port, shape: shape?.toSpliced(axis < 0 ? axis + shape.length + 1 : axis, 0, null) };
  });
  const variant = `Scan ${stringifyJson(settings)}`;
  return around([given], [...states, ...scanned], body.outputs, variant, ({ operands, captures, key, results }) => {
    const graph = bodyWith(body, captures[0]!, 0, 0);
    const attribute = [graphAttribute('body', graph), ...attributesToProto('Scan', settings)];
    return nodeProto('Scan', ...withKey(key, operands, results), { name: 'Scan', attribute });
  });
}

/** A loop's states and results. If it draws random numbers, the key is the first of each. */
function withKey(key: string | undefined, states: string[], results: string[]): [input: string[], output: string[]] {
  if (!key) return [states, results];
  return [
    [key, ...states],
    ['lastKey', ...results],
  ];
}

/** A loop's body, with a key among its states at these places if it draws random numbers. */
function bodyWith({ model, inputs, draws }: Callable, captures: readonly string[], inputAt: number, outputAt: number) {
  const graph = asBody(model, 'body', [...inputs.map(() => undefined), ...captures, 'currentKey']);
  return draws ? carryingKey(graph, 'currentKey', inputAt, outputAt) : graph;
}

function checkStates(name: string, states: readonly Port[], outputs: readonly Port[]): void {
  const format = ({ dtype, shape }: Port): string => (shape ? `${dtype} ${formatDimensions(shape)}` : dtype);
  for (const [position, state] of states.entries()) {
    const next = outputs[position];
    if (!next) throw invalid(`The body ${quote(name)} gives no next value for its state ${quote(state.name)}.`);
    if (next.dtype === state.dtype && (!next.shape || !state.shape || suits(next.shape, state.shape))) continue;
    throw invalid(
      `The body ${quote(name)} takes its state ${quote(state.name)} as ${format(state)}, but gives ${format(next)} for it.`,
    );
  }
  if (outputs.length === 0) throw invalid(`The body ${quote(name)} gives nothing.`);
}

/** An input that suits both branches. */
function strictest(port: Port, other: Port, otherName: string): Port {
  const [shape, second] = [port.shape ?? other.shape, other.shape ?? port.shape];
  const merged = shape?.map((size, axis) => (typeof second![axis] === 'number' ? second![axis] : size));
  if (!merged || (shape!.length === second!.length && suits(merged, shape!))) return { ...port, shape: merged };
  throw invalid(
    `One branch takes ${quote(port.name)} as ${formatDimensions(shape!)}, and ${quote(otherName)} takes ${formatDimensions(second!)}.`,
  );
}

const depthOf = ({ node }: GraphProto): number =>
  node.flatMap(subgraphsOf).reduce((deepest, graph) => Math.max(deepest, 1 + depthOf(graph)), 0);

/** A function that branches between two copies of another doubles in size, so a few commands could make any size. */
function checkRoom(models: readonly Model[]): void {
  const total = (measure: (model: Model) => number) => models.reduce((sum, model) => sum + measure(model), 0);
  if (models.some(({ graph }) => depthOf(graph) >= maximumTraceDepth)) {
    throw invalid(`If, Loop and Scan may nest ${maximumTraceDepth} deep.`);
  }
  if (total(({ graph }) => allNodes(graph.node).length) > maximumBodyNodes) {
    throw exhausted(`Its bodies may have ${maximumBodyNodes} nodes, with those of the bodies inside them.`);
  }
  if (total(({ weightBytes }) => weightBytes) > maximumWeightBytes) {
    throw exhausted(`The constants in its bodies may take ${maximumWeightBytes} bytes.`);
  }
}

/** The names of the values around a node. */
interface Surroundings {
  operands: string[];
  /** For each body. */
  captures: string[][];
  key: string | undefined;
  results: string[];
}

/** `variant` tells apart the nodes that can be made of the same bodies. */
function around(
  bodies: readonly Body[],
  inputs: readonly Port[],
  outputs: readonly Port[],
  variant: string,
  nodeOf: (names: Surroundings) => NodeProto,
): Callable {
  const draws = bodies.some(({ body }) => body.draws);
  const build = (): Model => {
    checkRoom(bodies.map(({ body }) => body.model));
    const operands = numbered('operand', inputs.length);
    const captures = bodies.map(({ body }, index) => numbered(`capture${index}.`, body.captures.length));
    const ports = [
      ...inputs.map(({ dtype }, position) => ({ name: operands[position]!, dtype })),
      ...bodies.flatMap(({ body }, index) =>
        captures[index]!.map((name, position) => ({ ...body.model.inputs[body.inputs.length + position]!, name })),
      ),
      ...(draws ? [{ name: 'key', dtype: 'uint64', shape: [] } as const] : []),
    ];
    const node = nodeOf({
      operands,
      captures,
      key: draws ? 'key' : undefined,
      results: numbered('result', outputs.length),
    });
    const dtypes = outputs.map(({ dtype }) => dtype);
    return modelAround(node, ports, dtypes);
  };
  const owner = bodies[0]!.body.model;
  const key = `${variant} ${bodies.map(({ body }) => body.model.number).join()}`;
  const { model } = owner.findDerived<{ model: Model }>(key) ?? owner.keepDerived(key, { model: build() });
  const captures = bodies.flatMap(({ body }) => body.captures);
  return {
    model,
    inputs,
    outputs,
    captures,
    updates: [],
    draws,
    sizesAreLinked: bodies.every(({ body }) => body.sizesAreLinked),
  };
}
