import { z } from 'zod';
import { inFlightLimit } from './commands.js';
import { maximumClusterSize, maximumCpuDevices, maximumTimerMilliseconds } from './limits.js';
import { size } from './schemas.js';

const placement = z.enum(['silent', 'warn', 'explicit']);

const clusteringOptions = z.object({
  clustering: z.boolean().describe('Whether runs of ops that repeat are compiled into one graph.'),
  minimumClusterSize: z.int().min(2).max(maximumClusterSize).describe('The fewest ops that make a cluster.'),
  constantFolding: z.boolean().describe('Whether what a cluster computes from constants alone is computed once.'),
});
export type ClusteringOptions = z.infer<typeof clusteringOptions>;

export const sessionOptions = z.strictObject({
  async: z.boolean().nullish().describe("Makes the session's own executor asynchronous."),
  inFlightLimit: inFlightLimit.nullish(),
  isolation: z.enum(['shared', 'dedicated']).nullish().describe('A dedicated session never shares its engine.'),
  seed: z
    .union([z.int(), z.bigint(), z.string().regex(/^-?\d{1,20}$/)])
    .nullish()
    .describe("An integer that makes the session's random draws repeatable."),
  idleSeconds: z
    .number()
    .positive()
    .max(maximumTimerMilliseconds / 1000)
    .nullish()
    .describe('How long the session lives with no use and no open socket.'),
  device: z.string().max(256).nullish().describe('Where a tensor goes when nothing else decides. By default CPU:0.'),
  placement: placement
    .nullish()
    .describe("What happens to an input on another device than its op's. By default silent."),
  softPlacement: z.boolean().nullish().describe('Falls back to the CPU when a device is absent or lacks a kernel.'),
  logPlacement: z.boolean().nullish().describe("Writes each op's device to the server's log."),
  cpuDevices: z.int().min(1).max(maximumCpuDevices).nullish().describe('Each is an engine of its own.'),
  threads: z.int().min(1).nullish().describe('For each CPU device. By default they share out the cores.'),
  clustering: clusteringOptions.shape.clustering.nullish(),
  minimumClusterSize: clusteringOptions.shape.minimumClusterSize.nullish(),
  constantFolding: clusteringOptions.shape.constantFolding.nullish(),
  forTask: z
    .string()
    .max(256)
    .nullish()
    .describe("The task that opens it, to use this task's devices. It ends with its sockets, or with that task."),
});
export type SessionOptions = z.infer<typeof sessionOptions>;

export const deviceDescription = z
  .object({
    name: z.string(),
    type: z.string(),
    incarnation: z.string().describe('Changes when the device restarts.'),
    tensors: size
      .optional()
      .describe('How many tensors the session holds there, or, in the list of devices, all sessions do.'),
    bytes: size.optional().describe("How many bytes they take. A custom device's are counted on those that it wraps."),
    hostBytes: size.optional().describe("For a GPU, how many of those bytes lie in the host's memory."),
    gpu: z
      .object({
        provider: z.string(),
        model: z.string().optional().describe("The adapter's name, where the driver tells it."),
        residentBytes: size.describe("What lies in the GPU's own memory for all sessions: tensors and weights."),
        limitBytes: size.describe('What each of its engines may hold there.'),
      })
      .optional(),
  })
  .meta({ id: 'Device' });
export type DeviceDescription = z.infer<typeof deviceDescription>;

export const sessionDescription = z
  .object({
    id: z.string(),
    async: z.boolean(),
    inFlightLimit,
    isolation: z.enum(['shared', 'dedicated']),
    seed: sessionOptions.shape.seed,
    idleSeconds: z.number(),
    device: z.string(),
    placement,
    softPlacement: z.boolean(),
    logPlacement: z.boolean(),
    cpuDevices: size,
    ...clusteringOptions.shape,
    names: z.array(z.string()).describe('The live names.'),
    tensors: size.describe('How many tensors the session holds, named or not.'),
    bytes: size.describe('How many bytes they take.'),
    devices: z.array(
      deviceDescription.extend({
        kind: z.string().optional().describe("A custom device's kind."),
        devices: z.array(z.string()).optional().describe('The devices beneath a custom one, which hold its bytes.'),
      }),
    ),
  })
  .meta({ id: 'Session' });
export type SessionDescription = z.infer<typeof sessionDescription>;
