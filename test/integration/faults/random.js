/** Each stream of a seed has numbers of its own, so one caller's choices do not depend on when another makes its. */
export function randomSource(seed, stream) {
  let state = Math.imul(seed, 1000) + stream;
  const next = () => {
    state = (state + 0x9e3779b9) | 0;
    const mixed = Math.imul(state ^ (state >>> 16), 0x85ebca6b);
    return (Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35) >>> 0) / 2 ** 32;
  };
  const between = (least, most) => least + Math.floor(next() * (most - least + 1));
  return { between, pick: (items) => items[between(0, items.length - 1)] };
}
