import type { Result } from '../../protocol/commands.js';
import type { Dtype } from '../../protocol/dtypes.js';
import { getOrInsert } from '../../protocol/maps.js';
import { isConcrete } from '../../protocol/ports.js';
import type { Shape } from '../../protocol/tensor.js';
import { forward } from '../cluster/forward.js';
import { Attachment } from '../cluster/homes.js';
import type { RemoteDevice } from '../cluster/remote-device.js';
import type { RemoteTask } from '../cluster/remote-tasks.js';
import type { Context } from '../commands/context.js';
import { Handle, type Summary } from '../handle.js';
import { Step, type Task } from '../task.js';
import { Variable, type DeclaredShape } from './variable.js';

/** What all of a session's names for one such value have in common. */
class RemoteValue {
  /** The reads since the session last assigned to it. Each is a tensor of its own, and to a tape they are one value. */
  reads = new WeakSet<Handle>();

  assigned(): void {
    this.reads = new WeakSet();
  }
}

const identities = new WeakMap<RemoteTask, Map<string, RemoteValue>>();

function identityOf(task: RemoteTask, shared: string): RemoteValue {
  const values = getOrInsert(identities, task, () => new Map());
  return getOrInsert(values, shared, () => new RemoteValue());
}

/** A session's name for a shared value that another task has. Each read of it is a tensor there. */
export class RemoteVariable extends Variable {
  readonly identity: RemoteValue;
  readonly attachment: Attachment;
  readonly summary: Summary;

  constructor(
    readonly shared: string,
    readonly device: RemoteDevice,
    readonly dtype: Dtype,
    readonly declared: DeclaredShape,
    /** The variable with which it is deleted. */
    readonly owner: RemoteVariable | undefined,
  ) {
    super();
    this.identity = identityOf(device.task, shared);
    this.attachment = new Attachment(device, 'variable', { type: 'variable.create', shared, dtype, shape: declared });
    const shape = isConcrete(declared) ? declared : undefined;
    this.summary = {
      dtype,
      shape,
      dimensions: shape,
      place: device,
      byteLength: undefined,
      state: 'ready',
      failure: undefined,
    };
  }

  read(task: Task): Handle {
    const { device } = this;
    const handle = new Handle(this.dtype, device);
    handle.shape = this.summary.shape;
    this.identity.reads.add(handle);
    new Step(task, device, device.adopting(this.attachment), [], [handle]).isLook = !task.computes;
    return handle;
  }

  async describe(name: string, context: Context): Promise<() => Result<'describe'>> {
    const guests = [context.hold(this).attachment];
    const description = await forward(context, this.device, {
      type: 'describe',
      guests,
      fields: ([name]) => ({ name }),
    });
    return () => ({ ...description, name });
  }

  claim(): this {
    this.attachment.claim();
    return this;
  }

  release(): void {
    this.attachment.release();
  }
}

/** `variable.create` on the variable's task. The name that it gets there ends with the command. */
export async function attachThere(
  context: Context,
  device: RemoteDevice,
  given: { shared: string; value?: unknown; dtype?: Dtype | null; shape?: DeclaredShape | null },
  owner: RemoteVariable | undefined,
): Promise<[RemoteVariable, created: boolean, Shape]> {
  const { dtype, shape, declaredShape, created } = await forward(context, device, {
    type: 'variable.create',
    guests: owner && [owner.attachment],
    fields: ([deleteWith]) => ({ ...given, name: '$variable', device: device.name, deleteWith }),
  });
  return [new RemoteVariable(given.shared, device, dtype, declaredShape!, owner), created, shape as Shape];
}
