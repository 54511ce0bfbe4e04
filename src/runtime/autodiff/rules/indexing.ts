import type { Size } from '../../ops/sizes.js';
import { outputsOf, type Term } from '../../ops/term.js';
import { rule, type Rules } from '../rule.js';
import { positions, ungather, ungatherElements } from './placing.js';
import { scatterRules } from './scatters.js';

/** For operators that pick along an axis, or from the flattened input when they are given none. */
function unpick(g: Term, x: Term, axis: number | undefined, picked: (size: Size) => Term): Term {
  if (axis === undefined) return ungather(g, picked(x.size), 0, [x.size]).reshape(x.shape);
  return ungather(g, picked(x.shape.at(axis)!), x.axis(axis), x.shape);
}

export const indexingRules: Rules = {
  ...scatterRules,

  Gather: rule<{ axis: number }>('nothing', ({ g, inputs: [x, indices], attributes: { axis } }) => [
    () => ungather(g, indices, x.axis(axis), x.shape),
  ]),

  GatherElements: rule<{ axis: number }>('nothing', ({ g, inputs: [x, indices], attributes: { axis } }) => [
    () => ungatherElements(g, indices, axis, x.shape),
  ]),

  GatherND: rule<{ batch_dims?: number }>('nothing', ({ g, inputs: [x, indices], attributes }) => [
    () => unpick(g, x, undefined, () => positions(g, x.shape).op('GatherND', [indices], attributes)),
  ]),

  ArrayFeatureExtractor: rule('nothing', ({ g, inputs: [x, indices] }) => [
    () => ungather(g, indices, x.rank - 1, x.shape),
  ]),

  Compress: rule<{ axis?: number }>('nothing', ({ g, inputs: [x, condition], attributes: { axis } }) => [
    () => unpick(g, x, axis, (size) => positions(g, [size]).op('Compress', [condition])),
  ]),

  // These two keep their input, to find the indices again when the caller did not ask for them.
  TopK: rule<{ axis: number }>('inputs', ({ g, inputs: [x], optional, outputs, attributes, opset }) => {
    const indices = outputs[1] ?? outputsOf('TopK', optional, attributes, { outputs: 2, opset })[1]!;
    return [() => ungatherElements(g, indices, attributes.axis, x.shape)];
  }),

  // The first occurrence of a value gets all of its cotangent.
  Unique: rule<{ axis?: number }>('inputs', ({ g, inputs: [x], outputs, attributes }) => {
    const firsts = outputs[1] ?? outputsOf('Unique', [x], attributes, { outputs: 2 })[1]!;
    return [() => unpick(g, x, attributes.axis, () => firsts)];
  }),
};
