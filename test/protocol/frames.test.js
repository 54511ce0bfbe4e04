import t from 'tap';
import { headOf, join, splitFrame } from '../../dist/protocol/frames.js';

t.test('a frame splits alike wherever its fragments end, and nothing is copied', async (t) => {
  const json = Buffer.from('{"id":1}');
  const payload = Buffer.from('0123456789');
  const frame = new Uint8Array([...headOf(String(json)), ...payload]);
  const outcomes = new Set();
  for (let first = 0; first <= frame.length; first++) {
    for (let second = first; second <= frame.length; second++) {
      const parts = splitFrame([frame.subarray(0, first), frame.subarray(first, second), frame.subarray(second)]);
      const areViews = [...parts.json, ...parts.payload].every(({ buffer }) => buffer === frame.buffer);
      outcomes.add(`${Buffer.from(join(parts.json))} ${Buffer.from(join(parts.payload))} ${areViews}`);
    }
  }
  t.strictSame([...outcomes], [`${json} ${payload} true`]);
});

t.test('a frame may end before its padding, but not within its JSON', async (t) => {
  const head = headOf('[1]');
  t.strictSame(splitFrame([head.subarray(0, 7)]).payload, []);
  for (const length of [0, 3, 6]) t.throws(() => splitFrame([head.subarray(0, length)]), { code: 'INVALID_ARGUMENT' });
});
