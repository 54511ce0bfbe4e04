import { fixed } from '../../ops/sizes.js';
import { outputsOf, type Term } from '../../ops/term.js';
import { rule, zeros, type Gradients, type Rule, type Rules } from '../rule.js';
import { onlyAlong, positions, shifted } from './placing.js';
import { widened } from './widened.js';

/** A scatter at fixed indices, and the gather that reads the same places. */
interface Places {
  read: (from: Term) => Term;
  write: (onto: Term, updates: Term, reduction?: string) => Term;
}

/** Of the updates to one place, only the one that is written last has any effect. */
function overwritten(g: Term, updates: Term, { read, write }: Places): Gradients {
  return [
    () => write(g, updates.filled(0)),
    undefined,
    () => {
      const own = positions(g, updates.shape);
      const survivors = read(write(own.filled(0, g.shape), own));
      return read(g).where(survivors.op('Equal', [own]));
    },
  ];
}

/** The values that tie for a place share its cotangent evenly. */
function contested(g: Term, y: Term, data: Term, updates: Term, { read, write }: Places): Gradients {
  const cotangent = widened(g);
  const [dataWins, updateWins] = [data.op('Equal', [y]), updates.op('Equal', [read(y)])];
  const winners = write(dataWins.cast(cotangent.dtype), updateWins.cast(cotangent.dtype), 'add');
  const share = cotangent.div(winners).cast(g.dtype);
  return [() => share.where(dataWins), undefined, () => read(share).where(updateWins)];
}

/**
 * For each factor, the product of the others in its group. Sorting makes each group a run, and then a scan from either
 * end doubles its reach with each pass. Nothing is divided, so zeros are no special case.
 */
function productOfOthers(factors: Term, groups: Term): Term {
  const count = fixed(factors.size);
  const [runs, order] = outputsOf('TopK', [groups.reshape([count]), count], {}, { outputs: 2 }) as [Term, Term];
  const sorted = factors.reshape([count]).op('Gather', [order]);
  const neighbours = (values: Term, distance: number) =>
    shifted(values, 0, distance).where(shifted(runs, 0, distance, -1).op('Equal', [runs]), 1);
  const scan = (direction: number) => {
    let product = neighbours(sorted, direction);
    for (let reach = 1; reach < count - 1; reach *= 2) product = product.mul(neighbours(product, reach * direction));
    return product;
  };
  return sorted.op('ScatterElements', [order, scan(1).mul(scan(-1))]).reshape(factors.shape);
}

function multiplied(g: Term, data: Term, updates: Term, { read, write }: Places): Gradients {
  return [
    () => write(g, updates, 'mul'),
    undefined,
    () => read(g.mul(data)).mul(productOfOthers(updates, read(positions(g, g.shape)))),
  ];
}

function scatter(writer: string, reader: string): Rule {
  return rule<{ axis?: number; reduction?: string }>(
    'everything',
    ({ g, y, inputs: [data, indices, updates], attributes: { axis, reduction } }) => {
      if (updates.size === 0) return [() => g, undefined, zeros(updates)];
      const along = axis === undefined ? {} : { axis };
      const places: Places = {
        read: (from) => from.op(reader, [indices], along),
        write: (onto, values, reduction) => onto.op(writer, [indices, values], { ...along, reduction }),
      };
      switch (reduction) {
        case 'add':
          return [() => g, undefined, () => places.read(g)];
        case 'mul':
          return multiplied(g, data, updates, places);
        case 'max':
        case 'min':
          return contested(g, y, data, updates, places);
        default:
          return overwritten(g, updates, places);
      }
    },
  );
}

export const scatterRules: Rules = {
  Scatter: scatter('ScatterElements', 'GatherElements'),
  ScatterElements: scatter('ScatterElements', 'GatherElements'),
  ScatterND: scatter('ScatterND', 'GatherND'),

  TensorScatter: rule<{ axis: number; mode: string }>(
    'nothing',
    ({ g, inputs: [, update], optional: [, , starts], attributes }) => {
      if (update.size === 0) return [() => g, zeros(update)];
      const axis = update.axis(attributes.axis);
      return [
        () => g.op('TensorScatter', [update.filled(0), starts], attributes),
        () => {
          const offsets = positions(g, onlyAlong(update.shape, axis));
          const firsts = starts?.reshape(onlyAlong(update.shape, 0));
          const written = firsts ? firsts.add(offsets).op('Mod', [g.shape[axis]]) : offsets;
          return g.op('GatherElements', [written.expand(update.shape)], { axis });
        },
      ];
    },
  ),
};
