/** The server's settings. Each is a flag, and also an `EAGERD_*` variable. */
import { InvalidArgumentError, Option } from 'commander';
import { defaultLimits, maximumClusterSize, maximumTimerMilliseconds, type Limits } from '../protocol/limits.js';
import { providers, type Provider } from '../runtime/engine/wire.js';
import { defaultCacheBytes } from '../storage/block-cache.js';
import { parseBucket } from '../storage/buckets.js';

export interface Config {
  host: string;
  port: number;
  dataDir?: string;
  bucket: string[];
  blockCacheBytes: number;
  token?: string;
  tokensFile?: string;
  metricsToken?: string;
  allowAnonymous: boolean;
  tlsCert?: string;
  tlsKey?: string;
  tlsCa?: string;
  allowOrigin: string[];
  allowHost: string[];
  cluster?: string;
  clusterFile?: string;
  job?: string;
  task?: number;
  plugin: string[];
  engines: number;
  clustering: boolean;
  minimumClusterSize: number;
  constantFolding: boolean;
  gpu: Provider | 'none';
  gpuMemory: number;
  opTimeout: number;
  idleSeconds: number;
  unclaimedSeconds: number;
  drainSeconds: number;
  drainDelaySeconds: number;
  logLevel: string;
  limits: Limits;
}

/** A message's length is a uint32 on an engine's pipe, and a WebSocket frame's an int32 in `ws`. */
export const limitFlags: Record<keyof Limits, [description: string, most: number]> = {
  jsonBytes: ['the longest JSON body or message', 2 ** 28],
  uploadBytes: ["the largest tensor upload or binary frame's payload", 2 ** 31],
  tensorBytes: ['the largest tensor', 2 ** 32 - 1],
  sessionBytes: ['the bytes that a session may hold', Number.MAX_SAFE_INTEGER],
  tenantBytes: ["the bytes that a tenant's sessions and shared objects may hold together", Number.MAX_SAFE_INTEGER],
  sharedBytes: [
    'the bytes that shared variables may hold together, and that shared queues may',
    Number.MAX_SAFE_INTEGER,
  ],
  unclaimedBytes: ['the bytes that were sent and not yet received', Number.MAX_SAFE_INTEGER],
  replayBytes: ['the bytes of replies that are kept for streams to resume', Number.MAX_SAFE_INTEGER],
  idempotencyKeys: ['the most Idempotency-Keys that are remembered', 2 ** 23],
  idempotencyBytes: ['the bytes of replies that are kept for Idempotency-Keys', Number.MAX_SAFE_INTEGER],
  bufferedBytes: ["the bytes of a tenant's unfinished requests and unread replies", Number.MAX_SAFE_INTEGER],
  requests: ["the most of a tenant's HTTP requests in flight", 2 ** 23],
  sockets: ["the most of a tenant's open WebSockets", 2 ** 23],
  idempotencySeconds: ['how long an Idempotency-Key is remembered', 604_800],
  commands: ['the most commands in one list', 2 ** 24],
  names: ['the most names in one session, and the most shared variables', 2 ** 23],
  sessions: ['the most open sessions', 2 ** 23],
  engines: ['the most engine processes, whatever they are for', 4096],
};

function wholeNumber(least: number, most: number): (text: string) => number {
  return (text) => {
    if (/^\d+$/.test(text.trim()) && Number(text) >= least && Number(text) <= most) return Number(text);
    throw new InvalidArgumentError(`It must be a whole number from ${least} to ${most}.`);
  };
}

function seconds(text: string): number {
  const most = maximumTimerMilliseconds / 1000;
  if (Number(text) > 0 && Number(text) <= most) return Number(text);
  throw new InvalidArgumentError(`It must be a number of seconds, above 0 and up to ${most}.`);
}

function secondsOrZero(text: string): number {
  const most = maximumTimerMilliseconds / 1000;
  if (text.trim() && Number(text) >= 0 && Number(text) <= most) return Number(text);
  throw new InvalidArgumentError(`It must be a number of seconds from 0 to ${most}.`);
}

function onOrOff(text: string): boolean {
  if (/^(on|true|yes|1)$/i.test(text.trim())) return true;
  if (/^(off|false|no|0)$/i.test(text.trim())) return false;
  throw new InvalidArgumentError('It must be on or off.');
}

/** An empty token or host is most often a variable that was meant to be set, and either would open the door. */
function word(text: string): string {
  if (/^[!-~]+$/.test(text.trim())) return text.trim();
  throw new InvalidArgumentError('It must be one or more printable ASCII characters, with no spaces.');
}

/** An empty path would stand for the working directory, or switch a safeguard off. */
function pathOf(kind: 'file' | 'folder'): (text: string) => string {
  return (text) => {
    if (text.trim()) return text;
    throw new InvalidArgumentError(`It must be the path of a ${kind}.`);
  };
}

/** Commander's own message would quote the value. */
function secret(flag: string, text: unknown): string | undefined {
  try {
    return text === undefined ? undefined : word(text as string);
  } catch (cause) {
    throw new Error(`${flag} (${variableOf(flag.slice(2))}) is invalid. ${(cause as Error).message}`, { cause });
  }
}

/** A StatefulSet's pod is named after its ordinal. */
function ordinal(text: string): number {
  const digits = /^(?:[a-z][\w.-]*-)?(\d{1,9})$/i.exec(text.trim())?.[1];
  if (digits !== undefined) return Number(digits);
  throw new InvalidArgumentError("It must be a task's number, or a name that ends in one, such as eagerd-2.");
}

function origin(text: string): string {
  if (text === '*') return text;
  const { protocol, host } = URL.canParse(text) ? new URL(text) : { protocol: '', host: '' };
  if (host) return `${protocol}//${host}`;
  throw new InvalidArgumentError('An origin is a scheme and a host, as in https://app.example.com, or *.');
}

function hostName(text: string): string {
  if (text === '*') return text;
  if (!text.includes('/') && URL.canParse(`http://${text}`)) return new URL(`http://${text}`).hostname;
  throw new InvalidArgumentError('A host is a name such as eagerd.example.com, or *.');
}

function bucket(text: string): string {
  if (/\s[a-z\d]+:\/\//i.test(text)) throw new InvalidArgumentError('Buckets are separated by commas.');
  try {
    return parseBucket(text);
  } catch (error) {
    throw new InvalidArgumentError((error as Error).message);
  }
}

/** A path may hold spaces, so only commas separate these. */
function pathsOf(parse: (text: string) => string): (text: string, earlier: string[]) => string[] {
  return (text, earlier) => [
    ...earlier,
    ...text
      .split(',')
      .map((path) => path.trim())
      .filter(Boolean)
      .map(parse),
  ];
}

function listOf(parse: (text: string) => string): (text: string, earlier: string[]) => string[] {
  return (text, earlier) => [...earlier, ...(text.match(/[^\s,]+/g) ?? []).map(parse)];
}

function option(flags: string, description: string): Option {
  const made = new Option(flags, description);
  return made.env(variableOf(made.name()));
}

function variableOf(name: string): string {
  return `EAGERD_${name.toUpperCase().replaceAll('-', '_')}`;
}

const limitOptions = Object.entries(limitFlags).map(([key, [description, most]]) => ({
  key: key as keyof Limits,
  option: option(`--max-${key.replace(/[A-Z]/g, (letter) => `-${letter.toLowerCase()}`)} <count>`, description)
    .argParser(wholeNumber(1, most))
    .default(defaultLimits[key as keyof Limits]),
}));

const groups = {
  Network: [
    option('--port <port>', 'the port to listen on; 0 takes a free one')
      .argParser(wholeNumber(0, 65_535))
      .default(8080),
    option('--host <address>', 'the address to listen on').argParser(word).default('127.0.0.1'),
    option(
      '--tls-cert <path>',
      'the certificate and its chain, in PEM; it switches TLS on, between tasks too',
    ).argParser(pathOf('file')),
    option('--tls-key <path>', "the certificate's private key, in PEM").argParser(pathOf('file')),
    option('--tls-ca <path>', "the authorities for other tasks' certificates, in PEM").argParser(pathOf('file')),
  ],
  Access: [
    option('--token <secret>', 'the bearer token that every route but the health checks asks for'),
    option('--tokens-file <path>', 'a JSON file that lists tenants, each with its tokens and buckets')
      .argParser(pathOf('file'))
      .conflicts(['token', 'bucket']),
    option('--metrics-token <secret>', "a token that reaches only /metrics, and sees every tenant's series"),
    option('--allow-anonymous <on|off>', 'whether to listen beyond loopback with no token')
      .argParser(onOrOff)
      .default(false, 'off'),
    option('--allow-origin <origins>', 'web origins that may call the server')
      .argParser(listOf(origin))
      .default([], 'none'),
    option('--allow-host <names>', 'host names that the server may be called by')
      .argParser(listOf(hostName))
      .default([], 'localhost and addresses'),
  ],
  'Files and plugins': [
    option('--data-dir <folder>', 'the folder for served functions, and for the files that commands name').argParser(
      pathOf('folder'),
    ),
    option('--bucket <uris>', 'the buckets that commands may name, as in s3://name or gs://name/folder')
      .argParser(pathsOf(bucket))
      .default([], 'none'),
    option('--block-cache-bytes <bytes>', 'the bytes of remote files that are kept in memory; 0 keeps none')
      .argParser(wholeNumber(0, Number.MAX_SAFE_INTEGER))
      .default(defaultCacheBytes),
    option('--plugin <modules>', 'the files of ES modules that add kinds of device, or filesystems')
      .argParser(pathsOf(String))
      .default([], 'none'),
  ],
  Cluster: [
    option('--cluster <json>', 'the addresses of all tasks, as in {"worker": ["host:port", …]}'),
    option('--cluster-file <path>', 'a file with the same JSON, which is watched for changes'),
    option('--job <name>', "this task's job, when the cluster has several").argParser(word),
    option('--task <number>', "this task's number, or a pod's name that ends in it").argParser(ordinal),
  ],
  Engines: [
    option('--engines <count>', 'how many engines sessions get before they share')
      .argParser(wholeNumber(1, 4096))
      .default(8),
    option('--gpu <provider>', 'how to reach GPUs')
      .choices([...providers, 'none'])
      .default('none'),
    option('--gpu-memory <bytes>', 'the bytes that an engine may hold on its GPU')
      .argParser(wholeNumber(2 ** 20, Number.MAX_SAFE_INTEGER))
      .default(2 ** 32),
    option('--clustering <on|off>', 'whether sessions compile runs of ops that repeat, by default')
      .argParser(onOrOff)
      .default(true, 'on'),
    option('--minimum-cluster-size <ops>', 'the fewest ops that are compiled together, by default')
      .argParser(wholeNumber(2, maximumClusterSize))
      .default(4),
    option('--constant-folding <on|off>', 'whether clusters compute their constants once, by default')
      .argParser(onOrOff)
      .default(true, 'on'),
  ],
  Operations: [
    option('--log-level <level>', 'the least important messages to log')
      .choices(['trace', 'debug', 'info', 'warn', 'error', 'fatal', 'silent'])
      .default('info'),
    option('--drain-seconds <seconds>', 'how long work in flight may go on after SIGTERM')
      .argParser(secondsOrZero)
      .default(20),
    option('--drain-delay-seconds <seconds>', 'how long to go on serving before that, while /readyz answers 503')
      .argParser(secondsOrZero)
      .default(0),
  ],
  Limits: [
    option('--op-timeout <seconds>', 'how long one op may run').argParser(seconds).default(60),
    option('--idle-seconds <seconds>', 'how long an unused session lives by default').argParser(seconds).default(600),
    option('--unclaimed-seconds <seconds>', 'how long a tensor that was sent waits for its recv')
      .argParser(seconds)
      .default(600),
    ...limitOptions.map(({ option }) => option),
  ],
};

export const serveOptions: readonly Option[] = Object.entries(groups).flatMap(([heading, options]) =>
  options.map((each) => each.helpGroup(`${heading}:`)),
);

export function configFrom(values: Record<string, unknown>): Config {
  const limits = Object.fromEntries(limitOptions.map(({ key, option }) => [key, values[option.attributeName()]]));
  const token = secret('--token', values.token);
  const metricsToken = secret('--metrics-token', values.metricsToken);
  return { ...values, token, metricsToken, limits } as Config;
}
