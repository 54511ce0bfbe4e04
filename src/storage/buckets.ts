/** The built-in object stores, and which of their buckets callers may use. */
import type { FilesystemKind } from '../plugin/index.js';
import { gcs } from './gcs.js';
import { s3 } from './s3.js';
import { formatUri, parseUri, type Address } from './uris.js';

export const objectStores: ReadonlyMap<string, FilesystemKind> = new Map(Object.entries({ gs: gcs, s3 }));

/** Reads one entry of a list of buckets, and gives its canonical URI. It may be any folder in one of `otherSchemes`. */
export function parseBucket(text: string, otherSchemes: readonly string[] = []): string {
  const address = parseUri(text);
  const isBucket = objectStores.has(address.scheme) && /^[a-z\d][\w.-]{1,220}[a-z\d](\/|$)/i.test(address.path);
  if (!isBucket && !otherSchemes.includes(address.scheme)) {
    throw new Error('A bucket is s3://name or gs://name, and may be followed by a folder.');
  }
  if (text.includes('*')) throw new Error('It takes no wildcard: a bucket or a folder stands for all that is in it.');
  return formatUri(address);
}

/** Whole parts are matched, so `s3://a/run` does not open `s3://a/run2`. A bare `scheme://` opens all of it. */
export function isListed(address: Address, buckets: readonly string[]): boolean {
  const uri = `${formatUri(address)}/`;
  return buckets.some((bucket) => uri.startsWith(bucket.endsWith('/') ? bucket : `${bucket}/`));
}
