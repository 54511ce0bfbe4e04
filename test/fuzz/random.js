import { createHash } from 'node:crypto';
import { randomSource } from '../gradient-check.js';

/** The text is hashed, because neighbouring seeds would begin with nearly the same draws. */
export function randomFor(text) {
  const random = randomSource(createHash('sha256').update(text).digest().readUInt32LE());
  const { next, integer, pick } = random;
  return {
    ...random,
    chance: (probability) => next() < probability,
    list: (least, most, make) => Array.from({ length: integer(least, most) }, (_, position) => make(position)),
    /** Calls one of the actions. */
    either: (...actions) => pick(actions)(),
  };
}

export const words = (text) => text.trim().split(/\s+/);
