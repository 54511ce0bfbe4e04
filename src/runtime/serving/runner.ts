/** Runs one function, on an engine that it keeps so that it stays compiled. */
import type { Result } from '../../protocol/commands.js';
import type { EagerError } from '../../protocol/errors.js';
import type { TensorOutput } from '../../protocol/schemas.js';
import { tensorFromOutput } from '../../protocol/tensor-json.js';
import { bytesOf, type HostTensor } from '../../protocol/tensor.js';
import type { GraphFunction } from '../functions/function.js';
import type { Session } from '../session.js';

/** Runs one command in a session that no caller knows of. */
export function runCommand(session: Session, command: object, payload: Uint8Array | undefined): Promise<Result> {
  return new Promise((resolve, reject) => {
    session.submit([command], {
      payload,
      binary: true,
      onSettled: ({ error, result }) => (error ? reject(error) : resolve(result!)),
    });
  });
}

export class Runner {
  #session: Session | undefined;

  constructor(
    private readonly name: string,
    private readonly callee: GraphFunction,
    private readonly openSession: () => Session,
  ) {}

  async run(tensors: readonly HostTensor[]): Promise<HostTensor[]> {
    if (!this.#session) {
      this.#session = this.openSession();
      // As the session's own function it runs at once, and joins no batch.
      this.#session.namespace.set(this.name, this.callee.claim());
    }
    const parts: Uint8Array[] = [];
    let offset = 0;
    const inputs = tensors.map(({ dtype, shape, data }) => {
      if (Array.isArray(data)) return { dtype, shape, data };
      parts.push(bytesOf(data));
      offset += data.byteLength;
      return { dtype, shape, bytes: [offset - data.byteLength, data.byteLength] };
    });
    const command = { type: 'call', function: this.name, inputs, fetch: 'bytes' };
    const result = await runCommand(this.#session, command, parts.length === 1 ? parts[0] : Buffer.concat(parts));
    return (result as Result<'call'>).outputs.map((output) => tensorFromOutput(output as TensorOutput));
  }

  /** Gives up the engine, and fails a run that is under way. The next run takes an engine again. */
  rest(reason: EagerError): void {
    this.#session?.close(reason);
    this.#session = undefined;
  }
}
