import type { Rules } from '../rule.js';

export const reductionRules: Rules = {};
