/** Guards for a node in a function, of whose inputs only some things are known. */
import { deserialize, serialize } from 'node:v8';
import { labelled } from '../../protocol/errors.js';
import type { Dimension } from '../../protocol/ports.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { guardAttributes, guardOperands, type Use } from './guards.js';

export interface Known {
  readonly constant?: HostTensor | undefined;
  readonly dimensions?: readonly Dimension[] | undefined;
}

export interface GuardedNode {
  readonly node: Use;
  /** `input` is the position of the function's input that an operand is. A skipped operand is undefined. */
  readonly operands: readonly ((Known & { readonly input?: number }) | undefined)[];
}

/** One instance, since a stack trace for each would slow every call. */
const leftUnchecked = new Error('A guard read what is not known.');

function unknown(): never {
  throw leftUnchecked;
}

/** A symbolic size is NaN, which fails every comparison. */
function standIn({ constant, dimensions }: Known): HostTensor {
  return (
    constant ?? {
      get dtype() {
        return unknown();
      },
      get shape() {
        return dimensions?.map((size) => (typeof size === 'number' ? size : NaN)) ?? unknown();
      },
      get data() {
        return unknown();
      },
    }
  );
}

export function guardAsFarAsKnown(node: Use, operands: readonly (Known | undefined)[]): void {
  guardAttributes(node);
  guardKnownOperands(node, operands);
}

/** The guards stop at the first thing that they read and that is unknown. */
function guardKnownOperands(node: Use, operands: readonly (Known | undefined)[]): void {
  try {
    guardOperands(
      node,
      operands.map((operand) => operand && standIn(operand)),
    );
  } catch (error) {
    if (error !== leftUnchecked) throw error;
  }
}

export function guardCall(nodes: readonly GuardedNode[], inputs: readonly HostTensor[]): void {
  for (const { node, operands } of nodes) {
    const known = operands.map((operand) => (operand?.input === undefined ? operand : told(inputs[operand.input]!)));
    labelled(node.op, () => guardKnownOperands(node, known));
  }
}

/** The values of a tensor that lies on a GPU are not to hand. */
function told(tensor: HostTensor): Known {
  return Object.hasOwn(tensor, 'data') ? { constant: tensor } : { dimensions: tensor.shape };
}

export function encodeGuarded(nodes: readonly GuardedNode[]): string {
  return serialize(nodes).toString('base64');
}

export function decodeGuarded(text: string): GuardedNode[] {
  return deserialize(Buffer.from(text, 'base64')) as GuardedNode[];
}
