/** A plugin with a timer of its own, which misbehaves when a device of one of its kinds is asked for. */
import { pathToFileURL } from 'node:url';

const after = (action) => () => {
  setTimeout(action);
  return {};
};
const { parseJson } = await import(new URL('../protocol/json-input.js', pathToFileURL(process.argv[1])));
setInterval(() => {}, 1000);

export default {
  version: 1,
  devices: {
    rejects: after(() => Promise.reject(new Error('a stray rejection'))),
    throws: after(() => {
      throw new Error('a stray exception');
    }),
    breaksServer: after(() => parseJson(Buffer.from('{'))),
  },
};
