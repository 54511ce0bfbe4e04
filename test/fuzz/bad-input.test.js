import t from 'tap';
import { briefProgramFlags } from '../support.js';
import { checkProperties } from './properties.js';

const counts = { requests: 5, frames: 3, models: 8, sequences: 2, operators: 25 };
await checkProperties(t, { counts, nodeFlags: briefProgramFlags });
