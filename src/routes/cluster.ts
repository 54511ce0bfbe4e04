/** The cluster's tasks, and their devices. */
import { z } from 'zod';
import {
  taskDescription,
  taskHeader,
  taskState,
  taskSyncPath,
  type TaskDescription,
  type TaskState,
} from '../protocol/cluster.js';
import { deviceDescription } from '../protocol/sessions.js';
import type { Peer } from '../runtime/cluster/peer.js';
import { finishLists } from '../runtime/draining.js';
import type { Tenant } from '../runtime/tenant.js';
import { readBody } from './bodies.js';
import type { Route } from './route.js';

const syncBody = z.strictObject({ sessions: z.array(z.string()).nullish() });

function describeSelf(tenant: Tenant): TaskDescription {
  const { name, incarnation } = tenant.cluster;
  return { name, incarnation, devices: tenant.describeDevices() };
}

async function describePeer(peer: Peer): Promise<TaskState & Pick<TaskDescription, 'devices'>> {
  if (!peer.isSilent) await peer.probe().catch(() => {});
  const { name, failure, heard } = peer;
  return failure ? { name, available: false, cause: failure.message, devices: [] } : { ...heard!, available: true };
}

export const clusterRoutes: Route[] = [
  {
    method: 'GET',
    path: '/v1/task',
    operationId: 'describeTask',
    summary: 'Describe the task that answers. Tasks send this to each other as their heartbeat',
    quiet: true,
    replies: { 200: taskDescription },
    handle: ({ tenant }) => describeSelf(tenant),
  },
  {
    method: 'POST',
    path: taskSyncPath,
    operationId: 'syncTask',
    summary:
      'Wait for the work now in flight in `sessions`, and in those that use the calling task. A task sends this as it drains',
    body: syncBody,
    replies: { 200: z.object({}) },
    async handle(call) {
      const named = new Set(readBody(call, syncBody).sessions);
      const caller = String(call.request.headers[taskHeader]);
      const hangUp = new AbortController();
      call.reply.raw.once('close', () => hangUp.abort());
      const sessions = [...call.tenant.liveSessions].filter(({ id, remote }) => named.has(id) || remote.uses(caller));
      await finishLists(sessions, hangUp.signal);
      return {};
    },
  },
  {
    method: 'GET',
    path: '/v1/devices',
    operationId: 'listDevices',
    summary: "List the cluster's tasks, and the devices of those that are available",
    replies: { 200: z.object({ devices: z.array(deviceDescription), tasks: z.array(taskState) }) },
    async handle({ tenant }) {
      const others = await Promise.all(tenant.cluster.peers.map(describePeer));
      const tasks = [{ ...describeSelf(tenant), available: true }, ...others];
      return {
        devices: tasks.flatMap(({ devices }) => devices),
        tasks: tasks.map((task) => ({ ...task, devices: undefined })),
      };
    },
  },
];
