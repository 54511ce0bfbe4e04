import { largeBytes } from '../../protocol/discard.js';
import type { EagerError } from '../../protocol/errors.js';
import {
  newIncarnation,
  type Computation,
  type Device,
  type DeviceStep,
  type Errand,
  type Guest,
} from '../devices/device.js';
import { Verdicts } from '../devices/verdicts.js';
import { unavailable } from './peer.js';
import type { RemoteTask } from './remote-tasks.js';
import { nameOf } from './step-commands.js';

/** A session's device on another task. */
export class RemoteDevice implements Device {
  readonly name: string;
  incarnation = newIncarnation();
  #verdicts: Verdicts | undefined;

  constructor(
    readonly task: RemoteTask,
    readonly type: string,
    index: number,
  ) {
    this.name = `${task.name}/device:${type}:${index}`;
  }

  submit(lane: number, step: DeviceStep): void {
    this.task.connect().submit(lane, this, step);
  }

  refusal(work: Computation): EagerError | undefined | Promise<unknown> {
    return this.type === 'CPU' ? undefined : (this.#verdicts ??= new Verdicts()).refusal(this, work);
  }

  cancel(lane: number, spareReads: boolean): void {
    this.task.session?.cancel(lane, spareReads);
  }

  /** Copies a step's input from a device of this task or of a third, with no detour through the session's own. */
  fetching({ task }: RemoteDevice): Errand {
    return {
      kind: 'errand',
      command: ({ inputs: [from], outputs: [name] }) => {
        // The step may have waited for this task's session to open.
        if (!task.session?.id) throw unavailable(task.name, 'it was lost before its tensor could be copied', false);
        const session = task === this.task ? undefined : task.session.id;
        return { type: 'copy', from, session, name, device: this.name };
      },
    };
  }

  /** Makes a step's output of what the task has as a guest, or under a name that it chose. */
  adopting(source: Guest | string): Errand {
    return {
      kind: 'errand',
      guests: typeof source === 'string' ? [] : [source],
      command: ({ guests: [guest], outputs: [name] }) => ({
        type: 'put',
        name,
        value: guest ?? source,
        device: this.name,
      }),
    };
  }

  free(id: number, byteLength: number): void {
    this.task.session?.release(nameOf({ id }), byteLength >= largeBytes);
  }

  /** Its session there has gone, and its tensors with it. */
  lose(failure: EagerError): void {
    this.incarnation.failure = failure;
    this.incarnation = newIncarnation();
    this.#verdicts = undefined;
  }

  /** All of a task's devices end together. */
  close(): void {}
}
