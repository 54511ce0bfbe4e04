/** Checks the licence of every package that an install brings with it. The lock file also has those of other platforms. */
import { readFileSync } from 'node:fs';
import satisfies from 'spdx-satisfies';

const allowed = ['0BSD', 'Apache-2.0', 'BlueOak-1.0.0', 'BSD-2-Clause', 'BSD-3-Clause', 'ISC', 'MIT'];

function isAllowed(license) {
  try {
    return satisfies(license, allowed);
  } catch {
    // It is missing, or no SPDX expression.
    return false;
  }
}

const { packages } = JSON.parse(readFileSync('package-lock.json', 'utf8'));
const production = Object.entries(packages).filter(([path, { dev }]) => path && !dev);
const refused = production.filter(([, { license }]) => !isAllowed(license));
for (const [path, { license = 'none' }] of refused) console.error(`${path} has the licence ${license}.`);
console.log(`${production.length - refused.length} of ${production.length} packages have an allowed licence.`);
process.exitCode = refused.length > 0 ? 1 : 0;
