const origin = Number(process.hrtime.bigint()) / 1000 - performance.now() * 1000;

/** A steady clock that all processes of a machine share. */
export function microseconds(): number {
  return Math.round(origin + performance.now() * 1000);
}
