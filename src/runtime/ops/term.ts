/** The one way for the server's own formulas, such as gradient rules and optimisers, to emit ops. */
import type { Dtype } from '../../protocol/dtypes.js';
import { elementCount, sameShape, type HostTensor, type Shape } from '../../protocol/tensor.js';
import { tensorFromBare, type Bare, type Typed } from './operands.js';

export type Operand = Term | HostTensor | Bare;
export type GivenAttributes = Readonly<Record<string, unknown>>;

export interface EmitOptions {
  outputs?: number;
  opset?: number;
}

/** Where a term's ops go. */
export interface Emitter<Value extends Typed = Typed> {
  emit(
    op: string,
    operands: readonly (Value | HostTensor | Bare | null)[],
    attributes: GivenAttributes,
    options: EmitOptions,
  ): Value[];
  constant(value: HostTensor): Value;
  /** These three may have to wait for the engine. Then they throw, and the formula is run again when they can answer. */
  dimensionsOf(value: Value): readonly (number | string)[];
  shapeOf(value: Value): Shape;
  valuesOf(value: Value): number[];
}

/** A tensor in a formula. A formula must be pure, since it may be run more than once. */
export class Term {
  constructor(
    readonly emitter: Emitter,
    readonly value: Typed,
  ) {}

  get dtype(): Dtype {
    return this.value.dtype;
  }

  get shape(): Shape {
    return this.emitter.shapeOf(this.value);
  }

  get rank(): number {
    return this.shape.length;
  }

  get size(): number {
    return elementCount(this.shape);
  }

  /** The elements of a small tensor that decides a formula's structure, such as a list of axes. */
  get values(): number[] {
    return this.emitter.valuesOf(this.value);
  }

  /** An axis of this tensor, counted from the first. */
  axis(axis: number): number {
    return axis < 0 ? axis + this.rank : axis;
  }

  /** Applies an operator with this as its first input, and returns its first output. */
  op(name: string, others: readonly (Operand | null | undefined)[] = [], attributes: GivenAttributes = {}): Term {
    return op(name, [this, ...others], attributes);
  }

  /** A constant, by default of this tensor's dtype. */
  constant(value: Bare, dtype = this.dtype): Term {
    return new Term(this.emitter, this.emitter.constant(tensorFromBare(value, [dtype])));
  }

  /** A tensor of this dtype with `value` everywhere, by default in this shape. */
  filled(value: number, shape = this.shape): Term {
    return shape.length === 0 ? this.constant(value) : this.constant(value).op('Expand', [shape]);
  }

  add(other: Operand): Term {
    return op('Add', [this, other]);
  }

  sub(other: Operand): Term {
    return op('Sub', [this, other]);
  }

  mul(other: Operand): Term {
    return other === 1 ? this : op('Mul', [this, other]);
  }

  div(other: Operand): Term {
    return other === 1 ? this : op('Div', [this, other]);
  }

  /** `other - this`, for a bare `other`. */
  subFrom(other: Operand): Term {
    return op('Sub', [other, this]);
  }

  neg(): Term {
    return op('Neg', [this]);
  }

  square(): Term {
    return op('Mul', [this, this]);
  }

  sqrt(): Term {
    return op('Sqrt', [this]);
  }

  matMul(other: Operand): Term {
    return op('MatMul', [this, other]);
  }

  /** This where `condition` holds, and `otherwise` elsewhere. Unlike a product with a mask, it lets no NaN through. */
  where(condition: Operand, otherwise: Operand = 0): Term {
    return op('Where', [condition, this, otherwise]);
  }

  cast(dtype: Dtype): Term {
    return dtype === this.dtype ? this : op('Cast', [this], { to: dtype });
  }

  /** A 0 is a size of zero here, and does not copy the old size. */
  reshape(shape: Shape): Term {
    return op('Reshape', [this, shape], { allowzero: 1 });
  }

  expand(shape: Shape): Term {
    return op('Expand', [this, shape]);
  }

  transpose(perm: readonly number[]): Term {
    return perm.every((axis, position) => axis === position) ? this : op('Transpose', [this], { perm });
  }

  /** Sums over these axes, and over none when the list is empty. */
  sum(axes: readonly number[], { keepdims = false } = {}): Term {
    return axes.length === 0 ? this : op('ReduceSum', [this, axes], { keepdims });
  }

  /** Undoes broadcasting: sums this down to a shape that broadcasts to its own. */
  sumTo(shape: Shape): Term {
    const own = this.shape;
    if (sameShape(own, shape)) return this;
    const extra = own.length - shape.length;
    const stretched = range(own.length).filter((axis) => axis < extra || shape[axis - extra] !== own[axis]);
    const summed = this.sum(stretched);
    return stretched.length === extra ? summed : summed.reshape(shape);
  }
}

/** Applies an operator at the default opset. At least one operand must be a term. */
export function op(
  name: string,
  operands: readonly (Operand | null | undefined)[],
  attributes: GivenAttributes = {},
): Term {
  return outputsOf(name, operands, attributes, {})[0]!;
}

export function outputsOf(
  name: string,
  operands: readonly (Operand | null | undefined)[],
  attributes: GivenAttributes,
  options: EmitOptions,
): Term[] {
  const { emitter } = operands.find((operand) => operand instanceof Term)!;
  const values = operands.map((operand) => (operand instanceof Term ? operand.value : (operand ?? null)));
  return emitter.emit(name, values, attributes, options).map((value) => new Term(emitter, value));
}

export function range(length: number): number[] {
  return Array.from({ length }, (_, index) => index);
}
