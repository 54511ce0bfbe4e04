import type { Rules } from '../rule.js';
import { attentionRules } from './attention.js';
import { collectiveRules } from './collectives.js';
import { convolutionRules } from './convolutions.js';
import { elementwiseRules } from './elementwise.js';
import { indexingRules } from './indexing.js';
import { lossRules } from './losses.js';
import { normalizationRules } from './normalizations.js';
import { poolRules } from './pools.js';
import { productRules } from './products.js';
import { recurrentRules } from './recurrent.js';
import { reductionRules } from './reductions.js';
import { samplingRules } from './sampling.js';
import { shapeRules } from './shapes.js';
import { signalRules } from './signals.js';

export const rules: Rules = {
  ...attentionRules,
  ...collectiveRules,
  ...convolutionRules,
  ...elementwiseRules,
  ...indexingRules,
  ...lossRules,
  ...normalizationRules,
  ...poolRules,
  ...productRules,
  ...recurrentRules,
  ...reductionRules,
  ...samplingRules,
  ...shapeRules,
  ...signalRules,
};
