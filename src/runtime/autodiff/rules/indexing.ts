import type { Rules } from '../rule.js';

export const indexingRules: Rules = {};
