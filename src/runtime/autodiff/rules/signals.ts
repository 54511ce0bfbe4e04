import type { Rules } from '../rule.js';

export const signalRules: Rules = {};
