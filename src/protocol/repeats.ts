/** The first item that has the key of an earlier one. By default an item is its own key. */
export function findRepeat<Item>(
  items: readonly Item[],
  keyOf: (item: Item) => unknown = (item) => item,
): Item | undefined {
  const seen = new Set<unknown>();
  for (const item of items) {
    const key = keyOf(item);
    if (seen.has(key)) return item;
    seen.add(key);
  }
  return undefined;
}
