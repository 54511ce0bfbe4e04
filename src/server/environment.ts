/** Checks the `EAGERD_*` variables, since one that is misspelt would otherwise leave its setting at the default. */
import { didYouMean } from '../protocol/suggest.js';

/** Callers' programs read this, and often share a shell with the server. */
const callersVariables = ['EAGERD_URL'];

/** Kubernetes sets these in every pod for each Service, and so for one whose name is or begins with `eagerd`. */
function isServiceLink(name: string, value = ''): boolean {
  if (name.endsWith('_PORT') && /^(tcp|udp|sctp):\/\//.test(value)) return true;
  return /_SERVICE_(HOST|PORT(_\w+)?)$|_PORT_\d+_(TCP|UDP|SCTP)(_(PROTO|PORT|ADDR))?$/.test(name);
}

/** Call it before the flags are parsed, or a link's `EAGERD_PORT` would be taken for `--port`. */
export function dropServiceLinks(): void {
  for (const [name, value] of Object.entries(process.env)) {
    if (name.startsWith('EAGERD_') && isServiceLink(name, value)) Reflect.deleteProperty(process.env, name);
  }
}

export function checkVariables(known: readonly string[]): void {
  const allowed = new Set([...known, ...callersVariables]);
  const unknown = Object.keys(process.env).find((name) => name.startsWith('EAGERD_') && !allowed.has(name));
  if (unknown === undefined) return;
  throw new Error(`${unknown} is not a setting.${didYouMean(unknown, [...known]) || ' --help lists them.'}`);
}
