/** An engine's process and its pipes. */
import type { ChildProcess } from 'node:child_process';
import type { Socket } from 'node:net';
import { fileURLToPath } from 'node:url';
import type { Logger } from 'pino';
import { MessageReader, MessageWriter, replyDescriptor, requestDescriptor } from '../engine/pipe.js';
import type { EngineSettings } from '../engine/programs.js';
import type { Reply, Request } from '../engine/wire.js';
import { shortLifeFlags } from '../warm-up.js';
import { engineEnvironment } from './engine-environment.js';
import { spawnTethered } from './tethered.js';

export interface ChildObserver {
  /** Called for any bytes at all, since a large reply takes time to arrive. */
  heard(): void;
  received(replies: Reply[], payload: Buffer): void;
  ended(message: string): void;
}

/** Dawn says this of most adapters, each time it starts. */
const chatter = /^Warning: \w+ artificially reduced .*\n/gm;

export class EngineChild {
  readonly requests: MessageWriter<Request>;
  readonly #process: ChildProcess;

  constructor(settings: EngineSettings, log: Logger, observer: ChildObserver) {
    const main = fileURLToPath(new URL('../engine/main.js', import.meta.url));
    const inherited = process.execArgv.filter((flag) => shortLifeFlags.includes(flag));
    const child = spawnTethered(
      [...inherited, '--max-semi-space-size=4', main, JSON.stringify(settings)],
      engineEnvironment(settings.gpu?.provider),
      ['ignore', 'pipe', 'pipe', 'pipe'],
    );
    this.#process = child;
    child.on('error', (error) =>
      observer.ended(`The engine could not start (${(error as NodeJS.ErrnoException).code}).`),
    );
    // 'close' comes after the last reply has been read, so the steps that had finished are not blamed.
    child.on('close', (status, signal) => observer.ended(`The engine died (${signal ?? `exit status ${status}`}).`));
    child.stderr?.on('data', (output: Buffer) => {
      const text = String(output).replace(chatter, '');
      if (text.trim()) log.warn({ engine: this.pid, text }, 'engine output');
    });

    const pipes = child.stdio as unknown as (Socket | undefined)[] | undefined;
    const [requestPipe, replyPipe] = [pipes?.[requestDescriptor], pipes?.[replyDescriptor]];
    const reader = new MessageReader<Reply>((replies, payload) => observer.received(replies, payload));
    if (replyPipe) reader.readFrom(replyPipe.resume(), () => observer.heard());
    // A broken pipe means a dead engine, which 'close' reports with its cause.
    for (const pipe of [requestPipe, replyPipe]) pipe?.on('error', () => this.kill());
    this.requests = new MessageWriter((bytes) => requestPipe?.write(bytes));
  }

  get pid(): number | undefined {
    return this.#process.pid;
  }

  get traffic(): { sent: number; read: number } {
    const { bytesWritten = 0, writableLength = 0 } = (this.#process.stdio?.[requestDescriptor] ??
      {}) as Partial<Socket>;
    return { sent: bytesWritten, read: bytesWritten - writableLength };
  }

  kill(): void {
    this.#process.kill('SIGKILL');
  }
}
