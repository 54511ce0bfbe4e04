#!/usr/bin/env node
import { Command } from 'commander';
import { configFrom, serveOptions } from './config.js';
import type { InspectOptions } from './inspect.js';

const program = new Command('eagerd').description('Eager tensor execution as a service');

const serveCommand = program
  .command('serve')
  .description('Serve ONNX operators over REST and WebSocket')
  .action(async (values: Record<string, unknown>) => {
    await import('./serve.js')
      .then(({ serve }) => serve(configFrom(values)))
      .catch((error: Error) => program.error(`error: ${error.message}`));
  });
for (const option of serveOptions) serveCommand.addOption(option);

program
  .command('inspect')
  .description("Print a checkpoint's tensors, or an ONNX model's inputs, outputs and weights")
  .argument('<uri>', 'a path, or a URI such as s3://bucket/model.safetensors')
  .option('--json', 'print JSON')
  .addOption(serveOptions.find(({ long }) => long === '--plugin')!)
  .action(async (uri: string, options: InspectOptions) => {
    const { runInspect } = await import('./inspect.js');
    await runInspect(uri, options);
  });

await program.parseAsync();
