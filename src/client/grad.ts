/** A derivative is called as its function is, with a scope first, so these nest. */
import type { Scope } from './scope.js';
import type { Tensor } from './tensor.js';
import { mapLeaves, type Like, type Tree } from './trees.js';

type Value = Tensor | Promise<Tensor>;

/** A promise when the function gave one. */
type AsReturned<Returned, Result> = Returned extends Promise<unknown> ? Promise<Result> : Result;

type ScopedFunction<Input, Rest extends unknown[], Returned> = (scope: Scope, input: Input, ...rest: Rest) => Returned;

/** Makes a function that gives `compute`'s value, and the gradient of that value's sum with respect to `input`. */
export function valueAndGrad<Input extends Tree<Tensor>, Rest extends unknown[], Returned extends Value>(
  compute: ScopedFunction<Input, Rest, Returned>,
): ScopedFunction<Input, Rest, AsReturned<Returned, [value: Tensor, gradient: Like<Input>]>> {
  return (scope, input, ...rest) =>
    scope.tape((tape) => {
      // A copy tells the parameter from the same tensor used in another role, as by an enclosing derivative.
      // It stays on the parameter's device, so that the gradient ends there.
      const sources: Input = mapLeaves(input, (leaf) => tape.on(null).identity(leaf)) as never;
      tape.watch(sources);
      return andThen(compute(tape, sources, ...rest), (value: Tensor) => [value, tape.gradient(value, sources)]);
    }) as never;
}

/** Makes a function that gives the gradient of the sum of `compute`'s value with respect to `input`. */
export function grad<Input extends Tree<Tensor>, Rest extends unknown[], Returned extends Value>(
  compute: ScopedFunction<Input, Rest, Returned>,
): ScopedFunction<Input, Rest, AsReturned<Returned, Like<Input>>> {
  const both = valueAndGrad(compute);
  return (scope, input, ...rest) =>
    scope.scope((inner) => andThen<unknown[]>(both(inner, input, ...rest), ([, gradient]) => gradient)) as never;
}

function andThen<Given>(value: Given | Promise<Given>, next: (value: Given) => unknown): unknown {
  return value instanceof Promise ? value.then(next) : next(value);
}
