import t from 'tap';

t.test("the clock is the machine's, however long its module took to load", async (t) => {
  const now = performance.now.bind(performance);
  t.capture(performance, 'now', () => now() + 50);
  const { microseconds } = await import('../../dist/runtime/clock.js');
  t.capture(performance, 'now', now);

  const machine = () => Number(process.hrtime.bigint() / 1000n);
  const readings = [machine(), microseconds(), machine()];
  t.strictSame(
    readings,
    readings.toSorted((first, second) => first - second),
  );
});
