/** The update rules, as PyTorch defines them. */
import type { Command } from '../../protocol/commands.js';
import { invalid } from '../../protocol/errors.js';
import { slotsOf } from '../../protocol/optimizer-slots.js';
import { larger, minus } from '../ops/sizes.js';
import { op, type Term } from '../ops/term.js';

type Settings = Command<'optimizer.step'>;

export interface Optimizer {
  /** The state that it keeps for each variable. `step` is an int64 count, and the rest start as zeros like the variable. */
  readonly slots: readonly string[];
  /** Returns the new value, and then the new state. */
  update(weight: Term, gradient: Term, rate: Term, state: readonly Term[]): Term[];
}

function sgd(settings: Settings): Optimizer {
  const [momentum, weightDecay] = [settings.momentum ?? 0, settings.weightDecay ?? 0];
  if (settings.nesterov && momentum === 0) throw invalid('"nesterov" needs a "momentum".');
  return {
    slots: momentum > 0 ? slotsOf.momentum : [],
    update(weight, given, rate, [velocity]) {
      const gradient = weightDecay > 0 ? given.add(weight.mul(weightDecay)) : given;
      if (!velocity) return [weight.sub(gradient.mul(rate))];
      const next = velocity.mul(momentum).add(gradient);
      return [weight.sub((settings.nesterov ? gradient.add(next.mul(momentum)) : next).mul(rate)), next];
    },
  };
}

function adam(settings: Settings): Optimizer {
  const decoupled = settings.kind === 'adamw';
  const [beta1, beta2, epsilon] = [settings.beta1 ?? 0.9, settings.beta2 ?? 0.999, settings.epsilon ?? 1e-8];
  const weightDecay = settings.weightDecay ?? (decoupled ? 0.01 : 0);
  return {
    slots: slotsOf.adam,
    update(weight, given, rate, state) {
      const [steps, oldMean, oldVariance] = state as [Term, Term, Term];
      const gradient = weightDecay > 0 && !decoupled ? given.add(weight.mul(weightDecay)) : given;
      const decayed = weightDecay > 0 && decoupled ? weight.mul(rate.mul(weightDecay).subFrom(1)) : weight;
      const step = steps.add(1);
      const mean = oldMean.mul(beta1).add(gradient.mul(1 - beta1));
      const variance = oldVariance.mul(beta2).add(gradient.square().mul(1 - beta2));
      // In float64, since 1 - 0.999 has few digits left in float32.
      const correction = (beta: number) =>
        op('Pow', [step.constant(beta, 'float64'), step])
          .subFrom(1)
          .cast(weight.dtype);
      const scale = variance.div(correction(beta2)).sqrt().add(epsilon);
      return [decayed.sub(mean.div(scale).mul(rate.div(correction(beta1)))), step, mean, variance];
    },
  };
}

export function optimizerFor(settings: Settings): Optimizer {
  const foreign =
    settings.kind === 'sgd' ? (['beta1', 'beta2', 'epsilon'] as const) : (['momentum', 'nesterov'] as const);
  const stray = foreign.find((name) => settings[name] != null);
  if (stray) throw invalid(`"${stray}" is not a setting of ${settings.kind}.`);
  return settings.kind === 'sgd' ? sgd(settings) : adam(settings);
}

/** Scales all the gradients alike, so that their joint norm is at most `limit`. */
export function clipByNorm(gradients: readonly Term[], limit: number): Term[] {
  const dtype = gradients.some((gradient) => gradient.dtype === 'float64') ? 'float64' : 'float32';
  const squares = gradients.map((gradient) => gradient.cast(dtype).op('ReduceSumSquare', [], { keepdims: 0 }));
  const factor = op('Min', [op('Div', [limit, op('Sum', squares).sqrt().add(1e-6)]), 1]);
  return gradients.map((gradient) => gradient.mul(factor.cast(gradient.dtype)));
}

/** Rows that were appended to a variable since its last step start with zeros for their state. */
export function withRowsOf(weight: Term, state: Term): Term {
  const added = state.rank === weight.rank ? larger(minus(weight.shape[0]!, state.shape[0]!), 0) : 0;
  return added === 0 ? state : state.op('Pad', [[0, added], null, [0]]);
}
