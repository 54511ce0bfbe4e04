import type { Rules } from '../rule.js';

export const lossRules: Rules = {};
