/** How a workload is timed. systems/harness.py follows the same schedule in the same way. */
export const schedule = { warmUpSeconds: 2, rounds: 9, roundSeconds: 0.5 };

/** Gives each round's mean seconds per run. Every result is checked, with the clock stopped. */
export async function timeRounds(workload) {
  await timeRound(workload, schedule.warmUpSeconds);
  const rounds = [];
  while (rounds.length < schedule.rounds) rounds.push(await timeRound(workload, schedule.roundSeconds));
  return rounds;
}

async function timeRound({ run, check }, seconds) {
  let elapsed = 0;
  let runs = 0;
  while (elapsed < seconds) {
    const start = performance.now();
    const result = await run();
    elapsed += (performance.now() - start) / 1000;
    runs++;
    check(result);
  }
  return elapsed / runs;
}
