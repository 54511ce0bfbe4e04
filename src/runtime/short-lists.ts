/** Most of a command's lists have one item or none, and V8 makes room for seventeen at the first `push` to an empty one. */
export const none: readonly never[] = [];

/** It may change `list`, unless that is empty. */
export function appended<Item>(list: readonly Item[], item: Item): readonly Item[] {
  if (list.length === 0) return [item];
  (list as Item[]).push(item);
  return list;
}
