#!/usr/bin/env node
import { Command } from 'commander';
import { configFrom, serveOptions } from './config.js';
import { serve } from './serve.js';

const program = new Command('eagerd').description('Eager tensor execution as a service');

const serveCommand = program
  .command('serve')
  .description('Serve ONNX operators over REST and WebSocket')
  .action(async (values: Record<string, unknown>) => {
    await serve(configFrom(values)).catch((error: Error) => program.error(`error: ${error.message}`));
  });
for (const option of serveOptions) serveCommand.addOption(option);

await program.parseAsync();
