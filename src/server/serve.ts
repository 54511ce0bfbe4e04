import { mkdir } from 'node:fs/promises';
import type { AddressInfo } from 'node:net';
import { setFlagsFromString } from 'node:v8';
import { keepFreedBuffers } from '../protocol/discard.js';
import { findGpus } from '../runtime/devices/find-gpus.js';
import { Tenant } from '../runtime/tenant.js';
import { keepCommandsYoung, optimizeSooner } from '../runtime/warm-up.js';
import { abandonedMilliseconds, removeAbandonedDrafts } from '../storage/drafts.js';
import { Files } from '../storage/files.js';
import { Folder } from '../storage/folder.js';
import { FunctionFiles } from '../storage/function-files.js';
import type { Config } from './config.js';
import { createLog } from './log.js';
import { Membership } from './membership.js';
import { loadPlugins } from './plugins.js';

/** Serves until SIGINT or SIGTERM. */
export async function serve(config: Config): Promise<void> {
  const { host, port, dataDir, engines, opTimeout, idleSeconds, limits, logLevel } = config;
  const { clustering, minimumClusterSize, constantFolding } = config;
  keepFreedBuffers();
  keepCommandsYoung();
  // The heap is small, and V8 counts buffers towards its growth, so by default each upload costs a full collection.
  setFlagsFromString('--heap-growing-percent=80');
  const log = createLog(logLevel);
  if (dataDir !== undefined) {
    await mkdir(dataDir, { recursive: true }).catch(({ message }: Error) => {
      throw new Error(`--data-dir is not a folder, and can't be made one (${message})`);
    });
    // By then, whatever the last server was writing when it was killed counts as abandoned.
    setTimeout(() => void removeAbandonedDrafts(dataDir, { recursive: true }), 2 * abandonedMilliseconds).unref();
  }
  const { deviceKinds, filesystems } = await loadPlugins(config.plugin, log);
  const dataFolder = dataDir === undefined ? undefined : new Folder(dataDir, '--data-dir');
  const files = await Files.start({
    dataFolder,
    filesystems,
    buckets: config.bucket,
    cacheBytes: config.blockCacheBytes,
    maximumReadBytes: limits.uploadBytes,
    log,
  });
  const gpus = config.gpu === 'none' ? undefined : await findGpus(config.gpu);
  if (gpus) log.info(gpus, 'GPUs found');
  const membership = await Membership.from(config, log);
  const tenant = new Tenant({
    cluster: membership.cluster,
    deviceKinds,
    gpus,
    gpuMemory: config.gpuMemory,
    files,
    functionFiles: dataFolder && new FunctionFiles(dataFolder, files),
    engines,
    clustering: { clustering, minimumClusterSize, constantFolding },
    opTimeoutSeconds: opTimeout,
    idleSeconds,
    unclaimedSeconds: config.unclaimedSeconds,
    limits,
    log,
  });
  try {
    // The first engine starts, and the stored functions load, while the web framework loads.
    const building = import('./app.js').then(({ buildApp }) => buildApp(config, membership, tenant, log));
    const [app] = await Promise.all([building, tenant.start()]);
    await app.listen({ host, port });
    optimizeSooner();
    log.info({ port: (app.server.address() as AddressInfo).port }, 'ready');

    const signal = await new Promise((resolve) => process.once('SIGINT', resolve).once('SIGTERM', resolve));
    log.info({ signal }, 'shutting down');
    tenant.close();
    // Lets the commands that were just cancelled be answered.
    await new Promise(setImmediate);
    for (const socket of app.websocketServer.clients) socket.terminate();
    await app.close();
  } finally {
    tenant.close();
    membership.close();
  }
}
