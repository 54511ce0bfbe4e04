import t from 'tap';
import { briefProgramFlags } from '../support.js';
import { checkProperties } from './properties.js';

const counts = { requests: 10, frames: 5, models: 15, sequences: 3, operators: 60 };
await checkProperties(t, { counts, nodeFlags: briefProgramFlags });
