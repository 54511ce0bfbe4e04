/** What `/metrics` shows. It is loaded by the first scrape, and reads plain counts that are kept elsewhere. */
import { AggregatorRegistry, collectDefaultMetrics, Registry, type PrometheusContentType } from 'prom-client';
import type { Tenant } from '../runtime/tenant.js';
import { durationBounds, type RouteTally, type Traffic } from './traffic.js';

/** No label's value may come from a caller. */
type Labels = Record<string, string | number>;
type Sample = [value: number, labels?: Labels, suffix?: string];

interface Family<Subject> {
  readonly name: string;
  readonly type: 'counter' | 'gauge' | 'histogram';
  readonly help: string;
  readonly read: (subject: Subject) => number | Sample[];
}

const sum = <Item>(items: Iterable<Item>, measure: (item: Item) => number): number =>
  [...items].reduce((total, item) => total + measure(item), 0);

const family =
  <Subject>(type: Family<Subject>['type']) =>
  (name: string, help: string, read: Family<Subject>['read']): Family<Subject> => ({ name, type, help, read });

const counter = family<Tenant>('counter');
const gauge = family<Tenant>('gauge');

function byDevice(read: (pool: Tenant['engines']) => Sample[]): (tenant: Tenant) => Sample[] {
  return ({ pools }) =>
    pools.flatMap(([device, pool]) => read(pool).map(([value, labels]): Sample => [value, { device, ...labels }]));
}

function held(key: 'tensors' | 'bytes'): (tenant: Tenant) => Sample[] {
  return ({ liveSessions, pools }) => {
    const devices = [...liveSessions].flatMap((session) => session.devices);
    return pools.map(([device]) => {
      // A session's further CPU devices are shares of the one CPU.
      const parts = devices.filter(({ type, name }) => type === device || name.endsWith(`/device:${device}`));
      return [sum(parts, ({ incarnation }) => incarnation[key]), { device }];
    });
  };
}

const tenantFamilies = [
  counter('commands_total', 'Commands received.', ({ tally }) =>
    Object.entries(tally.received).flatMap(([type, count]): Sample[] => (count > 0 ? [[count, { type }]] : [])),
  ),
  counter('command_failures_total', 'Commands that failed, or were not run.', ({ tally }) =>
    [...tally.failures].flatMap(([type, codes]) => [...codes].map(([code, count]): Sample => [count, { type, code }])),
  ),
  gauge('sessions', 'Open sessions.', ({ liveSessions }) => sum(liveSessions, ({ id }) => Number(id !== ''))),
  gauge('tensors', "Live tensors on this task's devices.", held('tensors')),
  gauge('tensor_bytes', 'The bytes of the live tensors.', held('bytes')),
  gauge(
    'shared_objects',
    'Shared variables, shared queues and served functions.',
    ({ variables, queues, functions }) => [
      [variables.list().length, { kind: 'variable' }],
      [queues.list().length, { kind: 'queue' }],
      [functions.list().length, { kind: 'function' }],
    ],
  ),
  gauge('shared_bytes', 'The bytes of the shared objects.', ({ variables, queues, functions }) => [
    [sum(variables.list(), ({ byteLength }) => byteLength), { kind: 'variable' }],
    [sum(queues.list(), ({ bytes }) => bytes), { kind: 'queue' }],
    [sum(functions.list(), ({ onnx }) => onnx.byteLength), { kind: 'function' }],
  ]),
  gauge(
    'engines',
    'Engine processes.',
    byDevice(({ census }) => Object.entries(census).map(([use, count]) => [count, { use }])),
  ),
  counter(
    'engine_starts_total',
    'Engines started.',
    byDevice(({ starts }) => [[starts]]),
  ),
  counter(
    'engine_deaths_total',
    'Engines that crashed, were killed, ran past the op timeout or could not start.',
    byDevice(({ losses }) => [[losses]]),
  ),
  gauge('task_up', 'Whether a task of the cluster is up, as this one sees it.', ({ cluster }) => [
    [1, { task: cluster.name }],
    ...cluster.peers.map(({ name, failure }): Sample => [Number(!failure), { task: name }]),
  ]),
];

interface Calls {
  readonly tallies: readonly RouteTally[];
  readonly open: readonly { ws: boolean }[];
}

const callFamilies = [
  family<Calls>('counter')('http_requests_total', 'Requests that have ended.', ({ tallies }) =>
    tallies.flatMap(({ method, route, statuses }) =>
      [...statuses].map(([status, count]): Sample => [count, { method, route, status }]),
    ),
  ),
  family<Calls>('histogram')('http_request_duration_seconds', 'How long requests took.', ({ tallies }) =>
    tallies.flatMap(durationsOf),
  ),
  family<Calls>('gauge')('http_requests_in_flight', 'Open requests.', ({ open }) => sum(open, ({ ws }) => Number(!ws))),
  family<Calls>('gauge')('streams', 'Open WebSockets.', ({ open }) => sum(open, ({ ws }) => Number(ws))),
];

function durationsOf({ method, route, durations, seconds }: RouteTally): Sample[] {
  let count = 0;
  const buckets = durationBounds.map((bound, index): Sample => {
    count += durations[index]!;
    return [count, { method, route, le: bound === Infinity ? '+Inf' : bound }, '_bucket'];
  });
  return [...buckets, [seconds, { method, route }, '_sum'], [count, { method, route }, '_count']];
}

const serverFamilies = [
  family<boolean>('gauge')('ready', 'Whether /readyz answers 200.', (isReady) => Number(isReady)),
];

const processRegistry = new Registry();
collectDefaultMetrics({ register: processRegistry });
// Prometheus keeps `_total` for counters. These gauges are sums of others.
for (const kind of ['handles', 'requests', 'resources'])
  processRegistry.removeSingleMetric(`nodejs_active_${kind}_total`);

/** In prom-client's JSON form, which alone can be given a histogram's counts. */
function collect<Subject>(families: readonly Family<Subject>[], subject: Subject, tenant?: Tenant): object[] {
  return families.map(({ name, type, help, read }) => {
    const found = read(subject);
    const samples: Sample[] = typeof found === 'number' ? [[found]] : found;
    const values = samples.map(([value, labels, suffix = '']) => ({
      value,
      labels: { ...(tenant && { tenant: tenant.name }), ...labels },
      metricName: `eagerd_${name}${suffix}`,
    }));
    return { name: `eagerd_${name}`, type, help, values, aggregator: 'first' };
  });
}

/** `server` is given for a reader who may also see what belongs to no tenant. */
export function scrape(tenants: readonly Tenant[], traffic: Traffic, server?: { ready: boolean }): Promise<string> {
  const open = [...traffic.open];
  const callsOf = (tenant?: Tenant): object[] => {
    const calls = { tallies: traffic.talliesOf(tenant), open: open.filter((request) => request.tenant === tenant) };
    return collect(callFamilies, calls, tenant);
  };
  const parts = tenants.flatMap((tenant) => [callsOf(tenant), collect(tenantFamilies, tenant, tenant)]);
  if (!server) return AggregatorRegistry.aggregate(parts).metrics();
  const own = AggregatorRegistry.aggregate<PrometheusContentType>([
    ...parts,
    callsOf(),
    collect(serverFamilies, server.ready),
  ]);
  return Registry.merge([own, processRegistry]).metrics();
}
