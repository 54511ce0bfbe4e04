/** A tenant's engines: started on demand, with one warm spare, and reused. */
import { once } from 'node:events';
import { EagerError } from '../../protocol/errors.js';
import { EngineProcess, type EngineOptions } from './engine-process.js';

/** Engines are shared only within a group, so a sessionless request can never cost a session its tensors. */
type Group = 'shared' | 'dedicated' | 'sessionless' | 'serving';

/** `brief` is sessionless work that is sure to take next to no time, and so loses nothing by waiting for its like. */
export type Purpose = Group | 'brief';

export interface PoolOptions extends EngineOptions {
  /** How many engines a group gets before its leases share them. */
  engines: number;
  maximumEngines: number;
  keepsSpare: boolean;
}

export interface Lease {
  readonly engine: EngineProcess;
  end(): void;
}

interface Holder {
  readonly onDeath: (cause: EagerError) => void;
}

interface Member {
  readonly engine: EngineProcess;
  group: Group | 'idle' | 'abandoned';
  /** Not listeners on the engine, since removing one of those searches them all. */
  readonly holders: Set<Holder>;
  briefLeases: number;
  timer?: NodeJS.Timeout;
}

/** How long a second idle engine is kept for the next burst. */
const surplusMilliseconds = 30_000;
/** How long an op that nobody waits for may keep an engine. */
const abandonedMilliseconds = 1000;
/** Keeps an engine that cannot start from being started in a tight loop. */
const restartMilliseconds = 1000;

export class EnginePool {
  /** How many engines have died while they were leased. */
  deaths = 0;
  /** How many have ended unasked, whether or not they were leased. */
  losses = 0;
  starts = 0;

  /** Oldest first, so that the engine with the warmest cache is the first to be reused. */
  readonly #members = new Set<Member>();
  #closed = false;
  #cannotStart = false;

  constructor(private readonly options: PoolOptions) {}

  /** An op can wait for an engine that is starting, unless the last one failed to. */
  get ready(): boolean {
    return !this.#cannotStart || [...this.#members].some(({ engine }) => engine.ready);
  }

  /** How many engines there are for each use. */
  get census(): Record<Member['group'], number> {
    const census = { shared: 0, dedicated: 0, sessionless: 0, serving: 0, idle: 0, abandoned: 0 };
    for (const { group } of this.#members) census[group]++;
    return census;
  }

  get gpuBytes(): number {
    return [...this.#members].reduce((total, { engine }) => total + engine.gpuBytes, 0);
  }

  /** Resolves once ops can run, and rejects if the first engine cannot start. */
  async start(): Promise<void> {
    const { engine } = this.#startEngine();
    const [failure] = (await Promise.race([once(engine, 'ready'), once(engine, 'death')])) as [EagerError?];
    if (failure) throw failure;
  }

  lease(purpose: Purpose, onDeath: Holder['onDeath']): Lease {
    if (this.#closed) throw new EagerError('UNAVAILABLE', 'The server is shutting down.');
    const isBrief = purpose === 'brief';
    const group = isBrief ? 'sessionless' : purpose;
    const member = (isBrief ? this.#busyWithBriefWork() : undefined) ?? this.#choose(group);
    const holder = { onDeath };
    clearTimeout(member.timer);
    member.group = group;
    member.holders.add(holder);
    if (isBrief) member.briefLeases++;
    this.#keepSpare();
    return { engine: member.engine, end: () => this.#endLease(member, holder, isBrief) };
  }

  close(): void {
    this.#closed = true;
    for (const member of this.#members) this.#retire(member);
  }

  #with(group: Member['group']): Member[] {
    return [...this.#members].filter((member) => member.group === group);
  }

  /** On one engine such steps travel in batches, where on several each would wake a process. */
  #busyWithBriefWork(): Member | undefined {
    return this.#with('sessionless').find(({ holders, briefLeases }) => briefLeases === holders.size);
  }

  #choose(group: Group): Member {
    const { engines, maximumEngines } = this.options;
    const peers = group === 'dedicated' ? [] : this.#with(group);
    if (peers.length < engines) {
      const [idle] = this.#with('idle');
      if (idle) return idle;
      if (this.#members.size < maximumEngines) return this.#startEngine();
    }
    const [leastUsed] = peers.sort(
      (first, second) => first.holders.size - second.holders.size || first.engine.load - second.engine.load,
    );
    if (leastUsed) return leastUsed;
    throw new EagerError('RESOURCE_EXHAUSTED', `All ${maximumEngines} engines are in use (--max-engines).`, {
      reason: 'LIMIT_EXCEEDED',
      retryable: true,
    });
  }

  #endLease(member: Member, holder: Holder, isBrief: boolean): void {
    const { engine, holders } = member;
    holders.delete(holder);
    if (isBrief) member.briefLeases--;
    if (holders.size > 0 || !engine.alive) return;
    if (engine.load === 0) return this.#rest(member);
    // A running kernel can be ended only with its process.
    member.group = 'abandoned';
    member.timer = setTimeout(() => this.#retire(member), abandonedMilliseconds);
    engine.once('idle', () => this.#rest(member));
  }

  #rest(member: Member): void {
    clearTimeout(member.timer);
    member.group = 'idle';
    member.timer = setTimeout(() => {
      const surplus = this.#with('idle').slice(1);
      for (const other of surplus) this.#retire(other);
    }, surplusMilliseconds).unref();
  }

  #keepSpare(): void {
    const hasRoom = !this.#closed && this.#members.size < this.options.maximumEngines;
    if (this.options.keepsSpare && hasRoom && this.#with('idle').length === 0) this.#startEngine();
  }

  #retire(member: Member): void {
    this.#members.delete(member);
    member.engine.stop();
  }

  #startEngine(): Member {
    const engine = new EngineProcess(this.options);
    const member: Member = { engine, group: 'idle', holders: new Set(), briefLeases: 0 };
    this.#members.add(member);
    this.starts++;
    this.options.log.info({ engine: engine.pid }, 'engine started');
    engine.once('ready', () => (this.#cannotStart = false));
    engine.once('death', (cause) => {
      clearTimeout(member.timer);
      if (this.#members.delete(member)) {
        this.losses++;
        this.#cannotStart ||= !engine.ready;
        this.options.log.warn({ engine: engine.pid, cause: cause.message }, 'engine died');
      }
      if (member.holders.size > 0) this.deaths++;
      if (engine.ready) this.#keepSpare();
      else setTimeout(() => this.#keepSpare(), restartMilliseconds).unref();
      for (const { onDeath } of member.holders) onDeath(cause);
      // A closed device keeps its lease. Through these it would keep their next engines, and so on without end.
      member.holders.clear();
    });
    return member;
  }
}
