/** An engine: the child process that runs kernels. It ends when the server's end of its pipe closes. */
import './stop-signals.js';
import { writeSync } from 'node:fs';
import { Socket } from 'node:net';
import { keepFreedBuffers } from '../../protocol/discard.js';
import { optimizeSooner } from '../warm-up.js';
import { Gpu } from './gpu.js';
import { MessageReader, MessageWriter, replyDescriptor, requestDescriptor } from './pipe.js';
import type { EngineSettings } from './programs.js';
import { greeting, type Reply, type Request } from './wire.js';
import { Worker } from './worker.js';

keepFreedBuffers();
optimizeSooner();

// Writes block, so that a reply has left before the next kernel takes the thread.
const replies = new MessageWriter<Reply>((bytes) => {
  for (let written = 0; written < bytes.length;) {
    written += writeSync(replyDescriptor, bytes, written, Math.min(bytes.length - written, 2 ** 30));
  }
});
const settings = JSON.parse(process.argv[2]!) as EngineSettings;
const worker = new Worker(settings, settings.gpu && (await Gpu.open(settings.gpu)), replies);
const reader = new MessageReader<Request>((requests, payload) => worker.receive(requests, payload));

reader.readFrom(new Socket({ fd: requestDescriptor, writable: false }).on('close', () => process.exit()).resume());

replies.add({ id: greeting });
replies.flush();
