/** The one way for the server's own formulas, such as gradient rules and optimisers, to emit ops. */
import type { Dtype } from '../../protocol/dtypes.js';
import type { HostTensor, Shape } from '../../protocol/tensor.js';
import { tensorFromBare, type Bare, type Typed } from './operands.js';
import { fixed, isSame, product, SymbolicSize, type Size, type Sizes } from './sizes.js';

/** A size, or a list of them, goes wherever the bare numbers would. */
export type Operand = Term | HostTensor | Bare | Size | Sizes;
export type GivenAttributes = Readonly<Record<string, unknown>>;

export interface EmitOptions {
  outputs?: number;
  opset?: number;
}

/** Where a term's ops go. */
export interface Emitter<Value extends Typed = Typed> {
  readonly isTracing: boolean;
  emit(
    op: string,
    operands: readonly (Value | HostTensor | Bare | null)[],
    attributes: GivenAttributes,
    options: EmitOptions,
  ): Value[];
  constant(value: HostTensor): Value;
  /** These three may have to wait for the engine. Then they throw, and the formula is run again when they can answer. */
  dimensionsOf(value: Value): readonly (number | string)[];
  valuesOf(value: Value): number[];
  /** Like `valuesOf`, for a list that a trace may compute. It is undefined where the trace knows none of the elements. */
  sizesIn(value: Value): readonly (number | string)[] | undefined;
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

  /** In a trace some of these may be symbolic. */
  get shape(): Sizes {
    const dimensions = this.emitter.dimensionsOf(this.value);
    if (dimensions.every((size) => typeof size === 'number')) return dimensions;
    return dimensions.map((size, axis) =>
      typeof size === 'number' ? size : new SymbolicSize(() => this.op('Shape').op('Gather', [axis]), size),
    );
  }

  /** It is an error if any size is symbolic. */
  get fixedShape(): Shape {
    return this.shape.map(fixed);
  }

  get rank(): number {
    return this.emitter.dimensionsOf(this.value).length;
  }

  get size(): Size {
    return product(this.shape);
  }

  /** The elements of a small tensor that decides a formula's structure, such as a list of axes. */
  get values(): number[] {
    return this.emitter.valuesOf(this.value);
  }

  /** The elements of a list of sizes or offsets, which a trace may compute. */
  get asSizes(): Sizes {
    const known = this.emitter.sizesIn(this.value) ?? range(fixed(this.size)).map(() => undefined);
    return known.map((size, index) =>
      typeof size === 'number' ? size : new SymbolicSize(() => this.op('Gather', [index]).cast('int64'), size),
    );
  }

  /** An axis of this tensor, counted from the first. */
  axis(axis: number): number {
    return axis < 0 ? axis + this.rank : axis;
  }

  /** Applies an operator with this as its first input, and returns its first output. */
  op(name: string, others: readonly (Operand | null | undefined)[] = [], attributes: GivenAttributes = {}): Term {
    return op(name, [this, ...others], attributes);
  }

  /** A constant or a size, by default of this tensor's dtype. */
  constant(value: Bare | Size, dtype = this.dtype): Term {
    if (value instanceof SymbolicSize) return value.term.cast(dtype);
    return new Term(this.emitter, this.emitter.constant(tensorFromBare(value, [dtype])));
  }

  /** A tensor of this dtype with `value` everywhere, by default in this shape. */
  filled(value: number, shape = this.shape): Term {
    return shape.length === 0 ? this.constant(value) : this.constant(value).op('Expand', [shape]);
  }

  add(other: Operand): Term {
    return op('Add', [this, this.#matched(other)]);
  }

  sub(other: Operand): Term {
    return op('Sub', [this, this.#matched(other)]);
  }

  mul(other: Operand): Term {
    return other === 1 ? this : op('Mul', [this, this.#matched(other)]);
  }

  div(other: Operand): Term {
    return other === 1 ? this : op('Div', [this, this.#matched(other)]);
  }

  /** `other - this`, for a bare `other`. */
  subFrom(other: Operand): Term {
    return op('Sub', [this.#matched(other), this]);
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
  reshape(shape: Sizes): Term {
    return op('Reshape', [this, shape], { allowzero: 1 });
  }

  expand(shape: Sizes): Term {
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
  sumTo(shape: Sizes): Term {
    const own = this.shape;
    const extra = own.length - shape.length;
    const stretched = range(extra);
    const doubtful: number[] = [];
    for (const [axis, size] of shape.entries()) {
      if (isSame(size, own[extra + axis]!) || own[extra + axis] === 1) continue;
      if (size === 1) stretched.push(extra + axis);
      else if (size instanceof SymbolicSize) doubtful.push(extra + axis);
    }
    if (doubtful.length === 0) {
      const summed = this.sum(stretched);
      return stretched.length === extra ? summed : summed.reshape(shape);
    }

    // A symbolic size was stretched only if it turns out to be 1.
    const sizes = [...stretched.map(() => 1), ...doubtful.map((axis) => shape[axis - extra]!)];
    const axes = this.constant([...stretched, ...doubtful], 'int64').op('Compress', [
      listOf(this, sizes).op('Equal', [1]),
    ]);
    return this.op('ReduceSum', [axes], { noop_with_empty_axes: 1 }).reshape(shape);
  }

  /** A symbolic size takes this tensor's dtype, as a bare number would. */
  #matched(other: Operand): Operand {
    return other instanceof SymbolicSize ? this.constant(other) : other;
  }
}

/** An int64 vector. `beside` says where the ops go. */
function listOf(beside: Term, sizes: Sizes): Term {
  const parts = sizes.map((size) =>
    typeof size === 'number' ? beside.constant([size], 'int64') : size.term.op('Unsqueeze', [0]),
  );
  return parts.length === 1 ? parts[0]! : op('Concat', parts, { axis: 0 });
}

/** Applies an operator at the default opset. At least one operand must be a term. */
export function op(
  name: string,
  operands: readonly (Operand | null | undefined)[],
  attributes: GivenAttributes = {},
): Term {
  return outputsOf(name, operands, attributes, {})[0]!;
}

/** As `op`, for several outputs or another opset. */
export function outputsOf(
  name: string,
  operands: readonly (Operand | null | undefined)[],
  attributes: GivenAttributes,
  options: EmitOptions,
): Term[] {
  const first = operands.find((operand) => operand instanceof Term)!;
  const { emitter } = first;
  const values = operands.map((operand) => {
    if (operand instanceof Term) return operand.value;
    if (operand instanceof SymbolicSize) return operand.term.value;
    const isSymbolic = Array.isArray(operand) && operand.some((item) => item instanceof SymbolicSize);
    return isSymbolic ? listOf(first, operand as Sizes).value : (operand ?? null);
  });
  return emitter.emit(name, values, attributes, options).map((value) => new Term(emitter, value));
}

export function range(length: number): number[] {
  return Array.from({ length }, (_, index) => index);
}
