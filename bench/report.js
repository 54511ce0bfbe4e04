/** Writes the results as text, with tables that are also Markdown. */
const digits = new Intl.NumberFormat('en', { maximumSignificantDigits: 3 }).format;
const count = new Intl.NumberFormat('en').format;
const megabytes = (bytes) => `${digits(bytes / 1e6)} MB`;
const percent = (fraction) => `${digits(fraction * 100)}%`;
const duration = (seconds) => (seconds < 1e-3 ? `${digits(seconds * 1e6)} µs` : `${digits(seconds * 1e3)} ms`);
const verdict = (met) => (met === undefined ? 'not judged' : met ? 'met' : 'MISSED');
const absent = '-';

export function formatReport({ machine, versions, schedule, speed, memory }) {
  const software = Object.entries(versions).map((entry) => entry.join(' '));
  return [
    `${machine.processor}, ${machine.cores} cores, ${machine.platform}\n${software.join(', ')}`,
    ...(speed.length > 0 ? speedSections(speed, schedule) : []),
    ...(memory ? memorySections(memory) : []),
  ].join('\n\n');
}

function speedSections(speed, { rounds, roundSeconds, warmUpSeconds }) {
  const columnsOf = (field) => [...new Set(speed.flatMap((row) => Object.keys(row[field])))];
  const [systems, peers] = [columnsOf('times'), columnsOf('speeds')];
  const rows = speed.map(({ name, times, speeds, target, met }) => [
    name,
    ...systems.map((system) => (times[system] ? duration(times[system].seconds) : absent)),
    ...peers.map((peer) => (speeds[peer] ? `${digits(speeds[peer])}×` : absent)),
    target ? `${target.speed}× ${target.peer}: ${verdict(met)}` : absent,
  ]);
  return [
    `Medians of ${rounds} rounds of at least ${roundSeconds} s, after ${warmUpSeconds} s of warm-up:`,
    table(['workload', ...systems, ...peers.map((peer) => `speed vs ${peer}`), 'target'], rows),
    speed.map(({ name, summary }) => `- ${name}: ${summary}`).join('\n'),
  ];
}

function memorySections({ idle, growth, shapes, samples }) {
  const [firstOps, lastOps] = [samples[0], samples.at(-1)].map(({ ops }) => count(ops));
  const rows = [
    ['fresh, with one idle engine', megabytes(idle.bytes), `under ${megabytes(idle.target)}: ${verdict(idle.met)}`],
    [
      `most growth from ${firstOps} to ${lastOps} ops, ${count(shapes)} shapes`,
      percent(growth.fraction),
      `under ${percent(growth.target)}: ${verdict(growth.met)}`,
    ],
  ];
  const series = samples.map(({ bytes }) => digits(bytes / 1e6)).join(', ');
  return [
    table(['resident memory of the server and its engines', 'measured', 'target'], rows),
    `Every ${firstOps} ops, with ${samples.at(-1).engines} engines: ${series} MB`,
  ];
}

function table(heading, rows) {
  const widths = heading.map((_, column) => Math.max(...[heading, ...rows].map((row) => row[column].length)));
  return [heading, widths.map((width) => '-'.repeat(width)), ...rows]
    .map((row) => `| ${row.map((cell, column) => cell.padEnd(widths[column])).join(' | ')} |`)
    .join('\n');
}
