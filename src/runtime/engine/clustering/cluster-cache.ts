/** Decides which stretches run as clusters. Each is counted, then rehearsed, then compiled. */
import type Denque from 'denque';
import { LRUCache } from 'lru-cache';
import { maximumClusterSize } from '../../../protocol/limits.js';
import { kernelBytes } from '../costs.js';
import { totalSize } from '../gpu-tensor.js';
import type { Gpu } from '../gpu.js';
import type { EngineSettings } from '../programs.js';
import type { QueuedStep } from '../queued-step.js';
import { Cluster } from './cluster.js';
import { rehearse, type Plan } from './rehearsal.js';
import { Stretch, type Surroundings } from './stretch.js';

/** Measured, in microseconds: what compiling costs, and what a cluster then saves on each op. */
const price = { model: 500, node: 60, saved: 12 };
const bytes = { candidates: 8 * 2 ** 20, clusters: 32 * 2 ** 20, member: 256, node: 4096 };
/** A cluster that fails more often than not only doubles the work. */
const worstRecord = -2;
/** The verdict on a stretch that is neither to be cut shorter nor to be tried again. */
const barred = Infinity;

interface Candidate {
  rounds: number;
  /** A number says that only so many of its members can join. */
  verdict: Plan | number | undefined;
}

export interface Match {
  readonly stretch: Stretch;
  readonly cluster: Cluster;
  /** Whether it has yet to be compiled. */
  readonly isNew: boolean;
}

export class ClusterCache {
  /** Apart from the clusters, so that a stream of ops that never repeats drives none of them out. */
  readonly #candidates = new LRUCache<string, Candidate>({ maxSize: bytes.candidates });
  readonly #clusters = new LRUCache<string, Cluster>({
    maxSize: bytes.clusters,
    dispose: (cluster) => cluster.dispose(),
  });

  constructor(
    private readonly settings: EngineSettings,
    private readonly gpu: Gpu | undefined,
    private readonly surroundings: Surroundings,
  ) {}

  /** The steps that it has looked at will run alone, unless their cluster takes them out of the queue. */
  match(queue: Denque<QueuedStep>, limit = maximumClusterSize): Match | undefined {
    const { minimumSize, foldsConstants } = queue.peekFront()!.mode.clustering!;
    if (queue.length < minimumSize) return undefined;
    const stretch = new Stretch(queue, limit, this.surroundings);
    const isShort = stretch.members.length < minimumSize;
    const known = isShort ? undefined : this.#clusters.get(stretch.key);
    const verdict = known || isShort ? undefined : this.#count(stretch, foldsConstants && !this.gpu);
    if (typeof verdict === 'number' && verdict < stretch.members.length) return this.match(queue, verdict);

    for (const step of stretch.steps) step.isAlone = true;
    if (known) return { stretch, cluster: known, isNew: false };
    if (typeof verdict !== 'object') return undefined;
    return { stretch, cluster: new Cluster(verdict, this.settings.threads), isNew: true };
  }

  async compile({ stretch: { key }, cluster }: Match): Promise<void> {
    // This stands if compiling fails.
    this.#judge(key, barred);
    await cluster.compile(this.gpu);
    this.#candidates.delete(key);
    const compiled = kernelBytes(this.gpu, cluster.threads) + cluster.nodeCount * bytes.node;
    const size = compiled + 2 * sizeOfPlan(cluster.plan) + key.length;
    this.#clusters.set(key, cluster, { size: Math.min(size, bytes.clusters) });
  }

  failed({ stretch: { key }, cluster }: Match): void {
    cluster.record--;
    if (cluster.record > worstRecord) return;
    this.#clusters.delete(key);
    this.#judge(key, barred);
  }

  /** A compiled graph keeps the threads that it was made with. */
  clear(): void {
    this.#clusters.clear();
  }

  /** Compiling is due once the rounds so far would have repaid it, so it never more than doubles the cost of waiting. */
  #count(stretch: Stretch, foldsConstants: boolean): Candidate['verdict'] {
    const { key, members } = stretch;
    const candidate = this.#candidates.get(key) ?? this.#judge(key, undefined);
    candidate.rounds++;
    const isDue = candidate.rounds * members.length * price.saved >= price.model + members.length * price.node;
    if (isDue && candidate.verdict === undefined)
      rehearse(stretch, foldsConstants, (verdict) => this.#judge(key, verdict));
    return candidate.verdict;
  }

  #judge(key: string, verdict: Candidate['verdict']): Candidate {
    const candidate = { rounds: 0, verdict };
    const size = bytes.member + key.length + (typeof verdict === 'object' ? sizeOfPlan(verdict) : 0);
    this.#candidates.set(key, candidate, { size });
    return candidate;
  }
}

/** It keeps its programs alive, and so their attributes. */
function sizeOfPlan({ members, constants }: Plan): number {
  const attributes = members.reduce((total, { program }) => total + program.textLength, 0);
  return members.length * bytes.member + attributes + totalSize([...constants.values()]);
}
