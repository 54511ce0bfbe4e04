import { z } from 'zod';
import { inFlightLimit } from './commands.js';
import { maximumTimerMilliseconds } from './limits.js';
import { size } from './schemas.js';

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
});
export type SessionOptions = z.infer<typeof sessionOptions>;

export const deviceDescription = z
  .object({ name: z.string(), type: z.string(), incarnation: z.string().describe('Changes when the device restarts.') })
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
    names: z.array(z.string()).describe('The live names.'),
    tensors: size.describe('How many tensors the session holds, named or not.'),
    bytes: size.describe('How many bytes they take.'),
    devices: z.array(deviceDescription),
  })
  .meta({ id: 'Session' });
export type SessionDescription = z.infer<typeof sessionDescription>;
