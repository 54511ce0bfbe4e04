#!/usr/bin/env node
import { Command } from 'commander';
import { version } from '../protocol/version.js';
import { configFrom, serveOptions } from './config.js';
import { checkVariables, dropServiceLinks } from './environment.js';
import type { InspectOptions } from './inspect.js';

const program = new Command('eagerd')
  .description('Eager tensor execution as a service')
  .version(version)
  // A misspelt `--token=…` would be quoted whole.
  .configureOutput({ outputError: (text, write) => write(text.replace(/(unknown option '[^=']*)=.*'/, "$1'")) });

const serveCommand = program
  .command('serve')
  .description('Serve ONNX operators over REST and WebSocket')
  .action(async (values: Record<string, unknown>) => {
    try {
      checkVariables(serveOptions.map(({ envVar }) => envVar!));
      const config = configFrom(values);
      const { serve } = await import('./serve.js');
      await serve(config);
    } catch (error) {
      program.error(`error: ${withVariables((error as Error).message)}`);
    }
  });
for (const option of serveOptions) serveCommand.addOption(option);
serveCommand.addHelpText('after', '\nA flag overrides its variable. Lists are separated by commas.');

/** Messages name flags, which the operator may have given as variables. */
function withVariables(message: string): string {
  const named = new Set(message.match(/--[a-z-]+/g));
  const notes = serveOptions
    .filter((option) => named.has(option.long!) && serveCommand.getOptionValueSource(option.attributeName()) === 'env')
    .map(({ long, envVar }) => `(${long} was given as ${envVar})`);
  return [message, ...notes].join('\n');
}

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

dropServiceLinks();
await program.parseAsync();
