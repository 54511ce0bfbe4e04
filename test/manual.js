import { readdirSync, readFileSync } from 'node:fs';

export const root = new URL('..', import.meta.url);
export const readPage = (path) => readFileSync(new URL(path, root), 'utf8');

const topics = readdirSync(new URL('docs', root)).filter((name) => name.endsWith('.md'));
export const pages = ['README.md', ...topics.map((name) => `docs/${name}`)];

/** The manual's blocks of code in one language. */
export function examplesIn(language) {
  const block = new RegExp(`^\`\`\`${language}\n(.*?)^\`\`\`$`, 'gms');
  return pages.flatMap((page) => [...readPage(page).matchAll(block)].map(([, code]) => ({ page, code })));
}
