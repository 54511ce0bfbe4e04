import { distance } from 'fastest-levenshtein';

const simplify = (word: string): string => word.slice(0, 80).toLowerCase().replaceAll('_', '');
const sorted = (word: string): string => [...word].sort().join('');

/** The candidate that `word` most resembles, whatever its case and underscores. */
function nearest(word: string, candidates: Iterable<string>): string | undefined {
  const wanted = simplify(word);
  let best: string | undefined;
  let bestScore = Infinity;
  for (const candidate of candidates) {
    const simple = simplify(candidate);
    // A shared start counts for something, so that "Multiply" finds "Mul".
    const extendsOther = Math.min(wanted.length, simple.length) >= 3 && sharesStart(wanted, simple);
    // Among equals, the one with the same letters wins, because swapping two is the commonest slip.
    const edits = distance(wanted, simple) + distance(sorted(wanted), sorted(simple)) / 100;
    const score = extendsOther ? Math.min(edits, 1.5 + edits / 100) : edits;
    if (score < bestScore) [best, bestScore] = [candidate, score];
  }
  return best;
}

function sharesStart(first: string, second: string): boolean {
  return first.startsWith(second) || second.startsWith(first);
}

/** A sentence to follow "unknown such-and-such.", or nothing when there is no candidate. It lists a few far ones. */
export function didYouMean(word: string, candidates: Iterable<string>): string {
  const all = [...candidates];
  const suggestion = nearest(word, all);
  if (suggestion === undefined) return '';
  const isFar = distance(simplify(word), simplify(suggestion)) > Math.max(word.length, suggestion.length) / 2;
  return isFar && all.length <= 24 ? ` It must be one of ${all.join(', ')}.` : ` Did you mean "${suggestion}"?`;
}
