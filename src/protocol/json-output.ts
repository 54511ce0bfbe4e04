/**
 * `JSON.stringify`, less its losses: -0 keeps its sign, a bigint its digits, and a non-finite number is named in a
 * string. Bytes are written as the range that `placeBytes` gives them.
 */
export function stringifyJson(value: unknown, placeBytes?: (bytes: Uint8Array) => [number, number]): string {
  const write = (part: unknown): string => {
    if (isPlain(part)) return JSON.stringify(part ?? null);
    // Python reads "-0" as the integer 0.
    if (typeof part === 'number') return part === 0 ? '-0.0' : `"${part}"`;
    if (typeof part === 'bigint') return String(part);
    if (part instanceof Uint8Array) return JSON.stringify(placeBytes?.(part) ?? [...part]);
    if (Array.isArray(part)) return `[${part.map(write).join(',')}]`;
    const fields = Object.entries(part as object).filter(([, field]) => field !== undefined);
    return `{${fields.map(([key, field]) => `${JSON.stringify(key)}:${write(field)}`).join(',')}}`;
  };
  return write(value);
}

function isPlain(value: unknown): boolean {
  if (typeof value === 'number') return Number.isFinite(value) && !Object.is(value, -0);
  if (typeof value !== 'object' || value === null) return typeof value !== 'bigint';
  if (Array.isArray(value)) return value.every(isPlain);
  if (value instanceof Uint8Array) return false;
  for (const key in value) if (!isPlain((value as Record<string, unknown>)[key])) return false;
  return true;
}
