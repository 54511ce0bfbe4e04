/** The elementary functions of one argument. */
import type { Term } from '../../ops/term.js';
import { rule, type Rule, type Rules } from '../rule.js';
import { widened } from './widened.js';

type Formula<Attributes> = (g: Term, value: Term, attributes: Attributes) => Term;

/** A rule whose formula is in terms of the input. */
export function fromInput<Attributes = object>(formula: Formula<Attributes>): Rule {
  return rule<Attributes>('inputs', ({ g, inputs: [x], attributes }) => [
    () => formula(widened(g), widened(x), attributes).cast(x.dtype),
  ]);
}

/** A rule whose formula is in terms of the output, which the next op often keeps anyway. */
export function fromOutput<Attributes = object>(formula: Formula<Attributes>): Rule {
  return rule<Attributes>('outputs', ({ g, y, attributes }) => [() => formula(g, y, attributes)]);
}

/** 1 - x², factored so that it keeps its digits near ±1. */
const complement = (x: Term): Term => x.subFrom(1).mul(x.add(1));

export const unaryRules: Rules = {
  Neg: rule('nothing', ({ g }) => [() => g.neg()]),
  Abs: fromInput((g, x) => g.mul(x.op('Sign'))),
  Reciprocal: fromOutput((g, y) => g.mul(y).mul(y).neg()),
  Sqrt: fromOutput((g, y) => g.div(y.add(y))),
  Exp: fromOutput((g, y) => g.mul(y)),
  Log: fromInput((g, x) => g.div(x)),
  Erf: fromInput((g, x) => g.mul(x.square().neg().op('Exp')).mul(2 / Math.sqrt(Math.PI))),

  Sin: fromInput((g, x) => g.mul(x.op('Cos'))),
  Cos: fromInput((g, x) => g.mul(x.op('Sin')).neg()),
  Tan: fromOutput((g, y) => g.mul(y.square().add(1))),
  Asin: fromInput((g, x) => g.div(complement(x).sqrt())),
  Acos: fromInput((g, x) => g.div(complement(x).sqrt()).neg()),
  Atan: fromInput((g, x) => g.div(x.square().add(1))),

  Sinh: fromInput((g, x) => g.mul(x.op('Cosh'))),
  Cosh: fromInput((g, x) => g.mul(x.op('Sinh'))),
  Tanh: fromOutput((g, y) => g.mul(y.square().subFrom(1))),
  Asinh: fromOutput((g, y) => g.div(y.op('Cosh'))),
  Acosh: fromOutput((g, y) => g.div(y.op('Sinh'))),
  Atanh: fromInput((g, x) => g.div(complement(x))),
};
