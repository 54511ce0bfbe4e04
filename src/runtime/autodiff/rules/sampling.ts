import type { Rules } from '../rule.js';

export const samplingRules: Rules = {};
