/** How tasks are named, and what they tell each other. */
import { z } from 'zod';
import { deviceDescription } from './sessions.js';

export interface TaskId {
  readonly job: string;
  readonly index: number;
}

/** The task of a server that is in no cluster. */
export const loneTask: TaskId = { job: 'localhost', index: 0 };

export function taskName({ job, index }: TaskId): string {
  return `/job:${job}/replica:0/task:${index}`;
}

/** Names the task that sent a request. Its receiver answers for itself alone, and passes nothing on. */
export const taskHeader = 'eagerd-task';
/** Where a task that is draining waits for another's work. */
export const taskSyncPath = '/v1/task/sync';

const sessionId = /^(?<job>[\w-]+)\.(?<index>\d+)-(?<incarnation>[0-9a-f]{12})-[0-9a-f]{32}$/;

/** A session's id begins with its task and that task's incarnation. */
export function originOf(id: string): { task: string; incarnation: string } | undefined {
  const { job, index, incarnation } = sessionId.exec(id)?.groups ?? {};
  return incarnation === undefined ? undefined : { task: taskName({ job: job!, index: Number(index) }), incarnation };
}

const incarnation = z.string().describe('Changes when the task restarts.');

/** The answer to a heartbeat. */
export const taskDescription = z
  .object({ name: z.string(), incarnation, devices: z.array(deviceDescription) })
  .meta({ id: 'Task' });
export type TaskDescription = z.infer<typeof taskDescription>;

export const taskState = z
  .object({
    name: z.string(),
    available: z.boolean(),
    incarnation: incarnation.optional(),
    cause: z.string().optional().describe('Why it is not available.'),
  })
  .meta({ id: 'TaskState' });
export type TaskState = z.infer<typeof taskState>;
