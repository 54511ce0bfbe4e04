import { z } from 'zod';
import { dtype } from './schemas.js';

const parameter = z
  .object({
    name: z.string(),
    type: z.string().describe('A type variable: parameters that share one have the same dtype.'),
    optional: z.boolean(),
    variadic: z.boolean(),
    dtypes: z.array(dtype).describe('The dtypes that work on this server.'),
  })
  .meta({ id: 'Parameter' });

export const operatorDescription = z
  .object({
    name: z.string(),
    domain: z.string(),
    since: z.int().describe('The first opset in which the operator has this form.'),
    versions: z.array(z.int()).describe('The opsets at which its form changed.'),
    deprecated: z.boolean(),
    supported: z.boolean().describe('Whether this server can run it with any dtype at all.'),
    gradient: z
      .enum(['rule', 'flat', 'none', 'missing'])
      .describe('It has a rule; its gradient is zero; no float flows through it; or it lacks a rule.'),
    inputs: z.array(parameter),
    outputs: z.array(parameter),
    attributes: z.array(
      z.object({ name: z.string(), kind: z.string(), required: z.boolean(), default: z.unknown().optional() }),
    ),
  })
  .meta({ id: 'Operator' });
export type OperatorDescription = z.infer<typeof operatorDescription>;
