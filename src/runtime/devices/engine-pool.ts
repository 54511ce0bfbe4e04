/** A tenant's engines: started on demand, with one warm spare, and reused. */
import { once } from 'node:events';
import { EagerError } from '../../protocol/errors.js';
import { EngineProcess, type EngineOptions } from './engine-process.js';

/** Engines are shared only within a purpose, so a sessionless request can never cost a session its tensors. */
export type Purpose = 'shared' | 'dedicated' | 'sessionless' | 'serving';

export interface PoolOptions extends EngineOptions {
  /** How many engines a purpose gets before its leases share them. */
  engines: number;
  maximumEngines: number;
  keepsSpare: boolean;
}

export interface Lease {
  readonly engine: EngineProcess;
  end(): void;
}

interface Member {
  readonly engine: EngineProcess;
  purpose: Purpose | 'idle' | 'abandoned';
  leases: number;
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

  /** Oldest first, so that the engine with the warmest cache is the first to be reused. */
  readonly #members = new Set<Member>();
  #closed = false;

  constructor(private readonly options: PoolOptions) {}

  get ready(): boolean {
    return [...this.#members].some(({ engine }) => engine.ready);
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

  lease(purpose: Purpose): Lease {
    const member = this.#choose(purpose);
    clearTimeout(member.timer);
    member.purpose = purpose;
    member.leases++;
    this.#keepSpare();
    return { engine: member.engine, end: () => this.#endLease(member) };
  }

  close(): void {
    this.#closed = true;
    for (const member of this.#members) this.#retire(member);
  }

  #with(purpose: Member['purpose']): Member[] {
    return [...this.#members].filter((member) => member.purpose === purpose);
  }

  #choose(purpose: Purpose): Member {
    const { engines, maximumEngines } = this.options;
    if (this.#closed) throw new EagerError('UNAVAILABLE', 'The server is shutting down.');
    const peers = purpose === 'dedicated' ? [] : this.#with(purpose);
    if (peers.length < engines) {
      const [idle] = this.#with('idle');
      if (idle) return idle;
      if (this.#members.size < maximumEngines) return this.#startEngine();
    }
    const [leastUsed] = peers.sort(
      (first, second) => first.leases - second.leases || first.engine.load - second.engine.load,
    );
    if (leastUsed) return leastUsed;
    throw new EagerError('RESOURCE_EXHAUSTED', `All ${maximumEngines} engines are in use (--max-engines).`, {
      reason: 'LIMIT_EXCEEDED',
      retryable: true,
    });
  }

  #endLease(member: Member): void {
    const { engine } = member;
    if (--member.leases > 0 || !engine.alive) return;
    if (engine.load === 0) return this.#rest(member);
    // A running kernel can be ended only with its process.
    member.purpose = 'abandoned';
    member.timer = setTimeout(() => this.#retire(member), abandonedMilliseconds);
    engine.once('idle', () => this.#rest(member));
  }

  #rest(member: Member): void {
    clearTimeout(member.timer);
    member.purpose = 'idle';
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
    const member: Member = { engine, purpose: 'idle', leases: 0 };
    this.#members.add(member);
    this.options.log.info({ engine: engine.pid }, 'engine started');
    engine.once('death', ({ message }) => {
      clearTimeout(member.timer);
      if (this.#members.delete(member)) this.options.log.warn({ engine: engine.pid, cause: message }, 'engine died');
      if (member.leases > 0) this.deaths++;
      if (engine.ready) this.#keepSpare();
      else setTimeout(() => this.#keepSpare(), restartMilliseconds).unref();
    });
    return member;
  }
}
