import type { AddressInfo } from 'node:net';
import { Server as TlsServer } from 'node:tls';
import { setFlagsFromString } from 'node:v8';
import { keepFreedBuffers } from '../protocol/discard.js';
import { keepCommandsYoung, optimizeSooner } from '../runtime/warm-up.js';
import { abandonedMilliseconds, removeAbandonedDrafts } from '../storage/drafts.js';
import { checkExposure } from './access.js';
import type { Config } from './config.js';
import { createLog } from './log.js';
import { Membership } from './membership.js';
import { Tenants } from './tenants.js';
import { Tls } from './tls.js';
import { Traffic } from './traffic.js';

/** Serves until SIGINT or SIGTERM. */
export async function serve(config: Config): Promise<void> {
  const { host, port, dataDir } = config;
  keepFreedBuffers();
  keepCommandsYoung();
  // The heap is small, and V8 counts buffers towards its growth, so by default each upload costs a full collection.
  setFlagsFromString('--heap-growing-percent=80');
  await checkExposure(config);
  const log = createLog(config.logLevel);
  const tls = await Tls.from(config);
  const membership = await Membership.from(config, tls?.trust, log);
  const tenants = await Tenants.from(config, membership, log);
  if (dataDir !== undefined) {
    // By then, whatever the last server was writing when it was killed counts as abandoned.
    setTimeout(() => void removeAbandonedDrafts(dataDir, { recursive: true }), 2 * abandonedMilliseconds).unref();
  }
  try {
    // The first engine starts, and the stored functions load, while the web framework loads.
    const setup = { config, membership, tenants, traffic: new Traffic(), tls, log };
    const building = import('./app.js').then(({ buildApp }) => buildApp(setup));
    const [app] = await Promise.all([building, tenants.start()]);
    await app.listen({ host, port });
    if (app.server instanceof TlsServer) void tls?.keepRenewed(app.server, log);
    optimizeSooner();
    log.info({ port: (app.server.address() as AddressInfo).port }, 'ready');

    const signal = await new Promise((resolve) => process.once('SIGINT', resolve).once('SIGTERM', resolve));
    log.info({ signal }, 'shutting down');
    tenants.close();
    // Lets the commands that were just cancelled be answered.
    await new Promise(setImmediate);
    for (const socket of app.websocketServer.clients) socket.terminate();
    await app.close();
  } finally {
    tenants.close();
    membership.close();
  }
}
