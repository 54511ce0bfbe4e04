/** Recurrent layers, unrolled over time. The engine runs only layout 0, which has time as the first axis. */
import { fixed, isFixed, times, type Size } from '../../ops/sizes.js';
import { op, outputsOf, range, type Term } from '../../ops/term.js';
import { composite, type Rule, type Rules, type Use } from '../rule.js';
import { widened } from './widened.js';
import { activationsNamed, type Activation, type ActivationAttributes } from './recurrent-activations.js';

interface RecurrentAttributes extends ActivationAttributes {
  activations?: readonly string[];
  clip?: number;
  direction: string;
  hidden_size: number;
  input_forget?: number;
  linear_before_reset?: number;
}

type Three<Item> = [Item, Item, Item];

/** What a cell is given for one direction. */
interface Layer {
  readonly attributes: RecurrentAttributes;
  readonly recurrence: Term;
  /** Given only with linear_before_reset. Otherwise it is part of each step's input. */
  readonly recurrenceBias: Term | undefined;
  readonly peepholes: Term | undefined;
  readonly activations: Three<Activation>;
  readonly clip: Activation;
}

/** From the input's share of the gates and the states, to the next states. The hidden state is the first. */
type Step = (input: Term, ...states: Term[]) => Term[];

interface Cell {
  readonly stateCount: number;
  readonly defaultActivations: readonly string[];
  readonly step: (layer: Layer) => Step;
}

function split(x: Term, count: number, axis = 0): Term[] {
  return count === 1 ? [x] : outputsOf('Split', [x], { axis, num_outputs: count }, { outputs: count });
}

const concat = (parts: readonly Term[], axis: number): Term =>
  parts.length === 1 ? parts[0]! : op('Concat', parts, { axis });

const linear = (x: Term, weights: Term, addend: Term | undefined): Term =>
  x.op('Gemm', [weights, addend], { transB: true });

function simpleStep({ recurrence, activations: [f], clip }: Layer): Step {
  return (input, hidden) => [f(clip(linear(hidden, recurrence, input)))];
}

function gruStep({ attributes, recurrence, recurrenceBias, activations: [f, g], clip }: Layer): Step {
  const thirds = (x: Term, axis: number) => split(x, 3, axis) as Three<Term>;
  const blend = (update: Term, hidden: Term, candidate: Term) => [candidate.add(update.mul(hidden.sub(candidate)))];

  if (attributes.linear_before_reset) {
    return (input, hidden) => {
      const [inputs, echoes] = [thirds(input, 1), thirds(linear(hidden, recurrence, recurrenceBias), 1)];
      const gate = (index: 0 | 1) => f(clip(inputs[index].add(echoes[index])));
      return blend(gate(0), hidden, g(clip(inputs[2].add(gate(1).mul(echoes[2])))));
    };
  }
  const weights = thirds(recurrence, 0);
  return (input, hidden) => {
    const inputs = thirds(input, 1);
    const gate = (index: 0 | 1) => f(clip(linear(hidden, weights[index], inputs[index])));
    return blend(gate(0), hidden, g(clip(linear(gate(1).mul(hidden), weights[2], inputs[2]))));
  };
}

function lstmStep({ attributes, recurrence, peepholes, activations: [f, g, h], clip }: Layer): Step {
  const peepholeWeights = peepholes && split(peepholes, 3);
  return (input, hidden, memory) => {
    // ONNX orders them input, output, forget and cell.
    const sums = split(linear(hidden, recurrence, input), 4, 1);
    const gate = (index: number, seen: Term) =>
      f(clip(peepholeWeights ? sums[index]!.add(peepholeWeights[index]!.mul(seen)) : sums[index]!));
    const admit = gate(0, memory);
    const retain = attributes.input_forget ? admit.subFrom(1) : gate(2, memory);
    const next = retain.mul(memory).add(admit.mul(g(clip(sums[3]!))));
    return [gate(1, next).mul(h(next)), next];
  };
}

/** The inputs of every time step, as [time * batch, features]. With sequence_lens, which rows are not padding. */
interface Sequence {
  readonly rows: Term;
  readonly live: Term | undefined;
}

function readSequence(x: Term, lengths: Term | undefined): Sequence {
  const [steps, batch, features] = x.shape as Three<Size>;
  const rows = widened(x).reshape([times(batch, steps), features]);
  const clock = lengths
    ?.constant(0)
    .op('Range', [fixed(steps), 1])
    .op('Unsqueeze', [1]);
  const live = clock?.op('Less', [lengths]).reshape([times(batch, steps), 1]);
  // Padding may hold anything, NaN included.
  return { rows: live ? rows.where(live) : rows, live };
}

/** Runs one direction, and gives its part of each output. */
function unroll(
  cell: Cell,
  use: Use<RecurrentAttributes>,
  { rows, live }: Sequence,
  direction: number,
  activations: readonly Activation[],
): Term[] {
  const { inputs, optional, attributes } = use;
  const [steps, batch] = [fixed(inputs[0].shape[0]!), inputs[0].shape[1]!];
  const { clip: bound = -1, hidden_size: size, linear_before_reset: keepsBiasApart } = attributes;
  const own = (position: number) => optional[position] && widened(optional[position]).op('Gather', [direction]);

  const biases = own(3);
  const [inputBias, recurrenceBias] = biases ? split(biases, 2) : [];
  const step = cell.step({
    attributes,
    recurrence: own(2)!,
    recurrenceBias: keepsBiasApart ? recurrenceBias : undefined,
    peepholes: own(7),
    activations: activations as Three<Activation>,
    clip: (x) => (bound < 0 ? x : x.op('Clip', [-bound, bound])),
  });
  // One Split serves every step, since the gradient of each Slice would be as large as the whole sequence.
  const byStep = (all: Term) =>
    // Reshape tells a trace that each part is one batch, so that no step has to allow for broadcasting.
    split(all, steps).map((part) => (isFixed([batch]) ? part : part.reshape([batch, all.shape[1]!])));
  const shares = byStep(linear(rows, own(1)!, keepsBiasApart ? inputBias : inputBias?.add(recurrenceBias!)));
  const running = live && byStep(live);

  let states = range(cell.stateCount).map((state) => own(5 + state) ?? rows.filled(0, [batch, size]));
  const history: Term[] = [];
  const isReversed = direction === 1 || attributes.direction === 'reverse';
  for (const time of isReversed ? range(steps).reverse() : range(steps)) {
    const next = step(shares[time]!, ...states);
    states = running ? states.map((state, index) => next[index]!.where(running[time]!, state)) : next;
    history[time] = states[0]!;
  }

  // Outputs are zero over padding, and so are the last states of a sequence that is nothing but padding.
  const y = concat(history, 0);
  return [
    (live ? y.where(live) : y).reshape([steps, 1, batch, size]),
    ...states.map((state) => (running ? state.where(running[0]!) : state).reshape([1, batch, size])),
  ];
}

function recurrent(cell: Cell): Rule {
  return composite<RecurrentAttributes>((use) => {
    const { inputs, optional, attributes } = use;
    const defaults = cell.defaultActivations;
    const names = attributes.activations?.length ? attributes.activations : [...defaults, ...defaults];
    const activations = activationsNamed(names, attributes);
    const sequence = readSequence(inputs[0], optional[4]);
    const directions = range(attributes.direction === 'bidirectional' ? 2 : 1).map((direction) =>
      unroll(cell, use, sequence, direction, activations.slice(direction * defaults.length)),
    );
    return range(1 + cell.stateCount).map((output) => {
      const parts = directions.map((outputs) => outputs[output]!);
      return concat(parts, -3).cast(inputs[0].dtype);
    });
  });
}

export const recurrentRules: Rules = {
  RNN: recurrent({ stateCount: 1, defaultActivations: ['Tanh'], step: simpleStep }),
  GRU: recurrent({ stateCount: 1, defaultActivations: ['Sigmoid', 'Tanh'], step: gruStep }),
  LSTM: recurrent({ stateCount: 2, defaultActivations: ['Sigmoid', 'Tanh', 'Tanh'], step: lstmStep }),
};
