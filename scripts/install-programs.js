/** Installs what the checks would each install when they first need it, so that CI can do it while other work runs. */
import { environments, folderWith } from './conda.js';
import { installed, unpacked } from './debian.js';

for (const packages of Object.values(environments)) folderWith(packages);
if (!process.env.CHROMIUM) installed('chromium');
unpacked('nginx');
unpacked('prometheus', 'promtool');
