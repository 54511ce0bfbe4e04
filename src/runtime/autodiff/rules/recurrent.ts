import type { Rules } from '../rule.js';

export const recurrentRules: Rules = {};
