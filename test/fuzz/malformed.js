/** Spoils JSON values and bytes. */
import { asBytes } from './target.js';

const nested = (depth) => (depth === 0 ? 1 : [nested(depth - 1)]);
const oddValues = [
  ...[null, true, false, 0, -1, 1, 1.5, 33, 2 ** 31, 2 ** 32 + 1, 2 ** 53, -(2 ** 63), 1e308],
  ...[
    '',
    ' ',
    '$',
    '0',
    'NaN',
    '__proto__',
    'constructor',
    'toString',
    'a\0b',
    '\ud800',
    'é😀',
    '%',
    '*',
    'x'.repeat(300),
  ],
  ...[
    [],
    [[]],
    [null],
    [0, 0],
    [-1],
    [[1], []],
    [1, 'a'],
    [2 ** 40, 2 ** 40],
    [0, 2 ** 53 - 1],
    nested(33),
    nested(70),
  ],
  ...[
    {},
    { length: 1e9 },
    { toString: 1, valueOf: 1 },
    { constructor: null },
    JSON.parse('{"__proto__": {"type": "sync"}}'),
  ],
];
const oddTokens = [
  ...'"\\{}[],:-.e\0\xff\xc0\n ',
  '1e999',
  '-0',
  '99999999999999999999999',
  '\\ud800',
  'null',
  '\xef\xbb\xbf',
];

export const oddValue = (random) => structuredClone(random.pick(oddValues));

/** Every `[holder, key]` in a value. A long list of numbers stands for little, so only its start is counted. */
function placesIn(holder) {
  const keys = Object.keys(holder).slice(0, typeof holder[0] === 'number' ? 2 : undefined);
  return keys.flatMap((key) => [
    [holder, key],
    ...(holder[key] && typeof holder[key] === 'object' ? placesIn(holder[key]) : []),
  ]);
}

export function spoiledValue(random, value) {
  const root = [structuredClone(value)];
  for (let left = random.pick([1, 1, 2]); left > 0; left--) {
    const places = placesIn(root);
    const [[holder, key], [other, otherKey]] = [random.pick(places), random.pick(places)];
    random.either(
      () => (holder[key] = oddValue(random)),
      () => (holder[key] = oddValue(random)),
      () => (holder[key] = structuredClone(other[otherKey])),
      () => (holder[key] = [holder[key]]),
      () => (Array.isArray(holder) ? holder !== root && holder.splice(key, 1) : delete holder[key]),
      () => (Array.isArray(holder) ? holder.push(structuredClone(holder[key])) : (holder[otherKey] = oddValue(random))),
    );
  }
  return unblocked(root[0]);
}

/** To wait for a minute is right for these commands, and could not be told from a hang. */
export function unblocked(value) {
  for (const [holder, key] of placesIn([value])) {
    const command = holder[key];
    const blocks = ['queue.enqueue', 'queue.dequeue', 'recv'].includes(command?.type);
    if (blocks && (command.timeoutMs == null || (typeof command.timeoutMs === 'number' && command.timeoutMs > 2)))
      command.timeoutMs = 2;
  }
  return value;
}

export function spoiledBytes(random, given) {
  let text = Buffer.from(given).toString('latin1');
  for (let left = random.pick([1, 1, 2, 4]); left > 0; left--) {
    const [at, length] = [random.integer(0, text.length), random.integer(1, 12)];
    const splice = (count, added) => text.slice(0, at) + added + text.slice(at + count);
    text = random.either(
      () => splice(1, String.fromCharCode((text.charCodeAt(at) || 0) ^ (1 << random.integer(0, 7)))),
      () => splice(1, String.fromCharCode((text.charCodeAt(at) + random.pick([1, 255])) & 255)),
      () => splice(1, random.pick(['\0', '\x7f', '\x80', '\xff'])),
      () => splice(4, random.pick(['\0\0\0\0', '\xff\xff\xff\xff', '\xff\xff\xff\x7f'])),
      () => splice(random.integer(0, 1), random.pick(oddTokens)),
      () => splice(length, ''),
      () => splice(0, text.slice(at, at + length)),
      () => text.slice(0, at),
    );
  }
  return Buffer.from(text, 'latin1');
}

/** A JSON body, spoiled as a value or else as text. */
export function spoiledJson(random, value) {
  return random.chance(0.8) ? spoiledValue(random, value) : asBytes(spoiledBytes(random, JSON.stringify(value)));
}
