import type { Rules } from '../rule.js';

export const elementwiseRules: Rules = {};
