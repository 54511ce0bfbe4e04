/** A stream, and an asynchronous executor at its other end, which run one lane's steps at a time. */
import type { Result } from '../../protocol/commands.js';
import { largeBytes } from '../../protocol/discard.js';
import { EagerError } from '../../protocol/errors.js';
import type { DeviceStep, Guest, Outcome, OutputFacts, Place, Work } from '../devices/device.js';
import type { Guests, Stay } from './guests.js';
import type { Answer, Link } from './link.js';
import { blame, unavailable } from './peer.js';
import { commandFor, factsDescribed, factsIn, modelIn, nameOf, valueIn } from './step-commands.js';

/** The session's own executor limits what is in flight. A second limit would only keep a cancellation from being read. */
export const unlimited = 1_000_000;

const batchSize = 128;
/** A task that has nothing to do gets its first batch sooner. */
const firstBatchSize = 16;

export interface Host {
  readonly task: string;
  readonly incarnation: string;
  readonly guests: Guests;
  readonly lifecycle: { engineDied(): void };
}

export class RemoteLane {
  /** Guests that have been sent here, and so will have arrived for the commands that follow. */
  readonly #expected = new Set<Stay>();
  #hasFailed = false;
  /** Counts the cancellations that took reads with them. */
  #round = 0;

  constructor(
    readonly link: Link,
    private readonly executor: string,
    private readonly host: Host,
  ) {
    link.tell({ type: 'executor.create', name: executor, async: true, inFlightLimit: unlimited });
  }

  submit(device: Place, step: DeviceStep): void {
    const { link } = this;
    const { work } = step;
    // A list stops at its first failure, and a limit on bytes is for a list.
    const isApart = work.kind === 'vet' || isBulky(work);
    const isTaskBusy = link.unanswered > link.batched;
    const isFull = work.kind !== 'errand' && link.batched >= (isTaskBusy ? batchSize : firstBatchSize);
    if (isApart || isFull) link.flush();
    if (work.kind === 'read') this.#read(device, step, true);
    else this.#run(device, step);
    if (isApart) link.flush();
  }

  cancel(spareReads: boolean): void {
    if (!spareReads) this.#round++;
    this.link.tell({ type: 'executor.cancel', executor: this.executor });
    this.#hasFailed = true;
    this.reset();
  }

  /** Makes it ready for steps that have nothing to do with those before. */
  reset(): void {
    if (this.#hasFailed) this.link.tell({ type: 'executor.clear', executor: this.executor });
    this.#hasFailed = false;
    this.#expected.clear();
  }

  retire(): void {
    this.link.tell({ type: 'release', names: [this.executor] });
    this.link.close();
  }

  /** A read has no effect, so one that was only caught up in a failure or a cancellation is asked for again. */
  #read(device: Place, step: DeviceStep, isFirstTry: boolean): void {
    const round = this.#round;
    this.#ask(commandFor(step, device.name, []), (answer) => {
      const { error } = answer;
      if (error?.isDropped && isFirstTry && round === this.#round) this.#read(device, step, false);
      else step.finish(error ? { error: this.#blamed(error, step.work) } : { value: valueIn(answer) });
    });
    this.link.flush();
  }

  #run(device: Place, step: DeviceStep): void {
    const { work, outputs } = step;
    const { guests } = this.host;
    const stays = guestsOf(work, guests).map((guest) => guests.use(guest));
    let failure: EagerError | undefined;
    const finish = (outcome: () => Outcome): void => {
      for (const stay of stays) guests.done(stay);
      step.finish(failure ? { error: this.#blamed(failure, work) } : outcome());
    };

    let command;
    try {
      for (const stay of stays) this.#bring(stay, (error) => (failure ??= error));
      command = commandFor(
        step,
        device.name,
        stays.map(({ name }) => name),
      );
    } catch (error) {
      if (!(error instanceof EagerError)) throw error;
      failure = error;
      return queueMicrotask(() => finish(() => ({})));
    }

    // A result tells neither the bytes of strings nor where a GPU keeps a tensor.
    const described = device.type === 'CPU' && outputs.every(({ dtype }) => dtype !== 'string') ? [] : outputs;
    this.#ask(command, ({ result, error }) => {
      failure ??= error;
      if (described.length > 0) return;
      finish(() => ({ result, inferred: [], outputs: outputs.length > 0 ? factsIn(result!) : [] }));
    });
    const facts: OutputFacts[] = [];
    for (const output of described) {
      this.#ask({ type: 'describe', name: nameOf(output) }, ({ result, error }) => {
        failure ??= error;
        if (result) facts.push(factsDescribed(result as Result<'describe'>));
        if (output === described.at(-1)) finish(() => ({ outputs: facts }));
      });
    }
  }

  /** Each lane that needs a guest brings it until one has been told that it is there, so none waits for another. */
  #bring(stay: Stay, onFailure: (error: EagerError) => void): void {
    if (stay.hasArrived || this.#expected.has(stay)) return;
    const arrival = stay.guest.arrival(stay.name, this.host.incarnation);
    this.#expected.add(stay);
    this.#ask({ ...arrival, replace: true }, ({ error }) => {
      if (!error) return void (stay.hasArrived = true);
      this.#expected.delete(stay);
      onFailure(error);
    });
  }

  #ask(command: Record<string, unknown>, onAnswer: (answer: Answer) => void): void {
    command.executor = this.executor;
    this.link.ask(command, onAnswer);
  }

  /** Says which task it was, where the trouble is the task's and not the command's. */
  #blamed(error: EagerError, work: Work): EagerError {
    const { task } = this.host;
    this.#hasFailed = true;
    const isGone = error.reason?.startsWith('SESSION_') ?? (error.code === 'CANCELLED' || error.code === 'UNAVAILABLE');
    const blamed = isGone ? unavailable(task, 'it has ended this session') : error;
    if (blamed.reason === 'ENGINE_DIED') {
      this.host.lifecycle.engineDied();
      return blame(task, blamed);
    }
    if (blamed.reason !== 'TASK_UNAVAILABLE' || work.kind !== 'errand' || !work.hasEffect) return blamed;
    const message = `${blamed.message} The command was interrupted, and may have taken effect.`;
    return new EagerError(blamed.code, message, { reason: blamed.reason, retryable: false });
  }
}

function guestsOf(work: Work, guests: Guests): readonly Guest[] {
  if (work.kind === 'errand') return work.guests ?? [];
  const model = modelIn(work);
  return model ? [guests.of(model)] : [];
}

function isBulky(work: Work): boolean {
  return work.kind === 'put' && (Array.isArray(work.value.data) || work.value.data.byteLength >= largeBytes);
}
