import { parse as parseLosslessly } from 'lossless-json';
import { invalid } from './errors.js';
import { maximumNesting } from './limits.js';

const utf8 = new TextDecoder('utf-8', { fatal: true });
const [quotationMark, backslash, zero, nine, point] = Buffer.from('"\\09.');
const [openList, closeList, openObject, closeObject] = Buffer.from('[]{}');

/** Integers of up to 15 digits are exact as doubles. */
const safeDigits = 15;

/** Parses a caller's JSON. An integer beyond 2^53 arrives as a bigint, and so is never rounded. */
export function parseJson(bytes: Uint8Array): unknown {
  const { hasLongInteger } = survey(bytes);
  let text;
  try {
    text = utf8.decode(bytes);
  } catch {
    throw invalid('The JSON is not UTF-8 text.');
  }
  try {
    if (!hasLongInteger) return JSON.parse(text);
    return parseLosslessly(text, null, { parseNumber, onDuplicateKey: ({ newValue }) => newValue });
  } catch (error) {
    const hint = /[[,:]\s*-?(NaN|Infinity)/.test(text) ? ' Write "NaN", "Infinity" and "-Infinity" as strings.' : '';
    throw invalid(`This is not valid JSON: ${(error as Error).message.slice(0, 200)}.${hint}`);
  }
}

function parseNumber(token: string): number | bigint {
  const number = Number(token);
  return Number.isSafeInteger(number) || !/^-?\d{1,20}$/.test(token) ? number : BigInt(token);
}

/** One pass that allocates nothing, so that deep nesting is refused before it is built. */
function survey(bytes: Uint8Array): { hasLongInteger: boolean } {
  let depth = 0;
  let digits = 0;
  let hasLongInteger = false;
  for (let index = 0; index < bytes.length; index++) {
    const byte = bytes[index]!;
    if (byte >= zero! && byte <= nine!) {
      if (++digits === safeDigits + 1 && bytes[index - digits] !== point) hasLongInteger = true;
      continue;
    }
    digits = 0;
    if (byte === quotationMark) {
      while (++index < bytes.length && bytes[index] !== quotationMark) if (bytes[index] === backslash) index++;
    } else if (byte === closeList || byte === closeObject) {
      depth--;
    } else if ((byte === openList || byte === openObject) && ++depth > maximumNesting) {
      throw invalid(`JSON may be nested at most ${maximumNesting} levels deep.`);
    }
  }
  return { hasLongInteger };
}
