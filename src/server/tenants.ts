/** The server's tenants, and whose a token is. */
import { createHash, timingSafeEqual } from 'node:crypto';
import { mkdir } from 'node:fs/promises';
import { join } from 'node:path';
import type { Logger } from 'pino';
import { findGpus } from '../runtime/devices/find-gpus.js';
import { Tenant } from '../runtime/tenant.js';
import { Files } from '../storage/files.js';
import { Folder } from '../storage/folder.js';
import { FunctionFiles } from '../storage/function-files.js';
import type { Config } from './config.js';
import type { Membership } from './membership.js';
import { loadPlugins } from './plugins.js';
import { readSettingsFile, settingOf } from './settings-file.js';
import { parseTenants, type TenantDescription } from './tokens-file.js';

const digest = (text: string): Buffer => createHash('sha256').update(text).digest();

export class Tenants {
  readonly all: Tenant[] = [];
  readonly #keys: { readonly digest: Buffer; readonly tenant: Tenant }[] = [];
  #metricsKey: Buffer | undefined;

  static async from(config: Config, membership: Membership, serverLog: Logger): Promise<Tenants> {
    const { tokensFile, dataDir, clustering, minimumClusterSize, constantFolding } = config;
    const { deviceKinds, filesystems } = await loadPlugins(config.plugin, serverLog);
    const schemes = [...filesystems.keys()];
    const areListed = tokensFile !== undefined;
    const descriptions = areListed
      ? await settingOf('--tokens-file', async () => parseTenants(await readSettingsFile(tokensFile), schemes))
      : [onlyTenant(config, schemes)];
    const gpus = config.gpu === 'none' ? undefined : await findGpus(config.gpu);
    if (gpus) serverLog.info(gpus, 'GPUs found');

    const tenants = new Tenants();
    for (const { name, tokens, buckets, limits } of descriptions) {
      const log = areListed ? serverLog.child({ tenant: name }) : serverLog;
      const dataFolder = dataDir ? await makeFolder(dataDir, areListed ? name : undefined) : undefined;
      const files = await Files.start({
        dataFolder,
        filesystems,
        buckets,
        cacheBytes: Math.floor(config.blockCacheBytes / descriptions.length),
        maximumReadBytes: config.limits.uploadBytes,
        log,
      });
      const tenant = new Tenant({
        name,
        cluster: membership.join(tokens[0], log),
        deviceKinds,
        gpus,
        gpuMemory: config.gpuMemory,
        files,
        functionFiles: dataFolder && new FunctionFiles(dataFolder, files),
        engines: config.engines,
        clustering: { clustering, minimumClusterSize, constantFolding },
        opTimeoutSeconds: config.opTimeout,
        idleSeconds: config.idleSeconds,
        unclaimedSeconds: config.unclaimedSeconds,
        limits: { ...config.limits, ...limits },
        log,
      });
      tenants.all.push(tenant);
      tenants.#keys.push(...tokens.map((token) => ({ digest: digest(token), tenant })));
    }
    if (config.metricsToken !== undefined) tenants.#addMetricsToken(config.metricsToken);
    return tenants;
  }

  /** The tenant of every caller, on a server that asks for no token. */
  get anonymous(): Tenant | undefined {
    return this.#keys.length === 0 ? this.all[0] : undefined;
  }

  get ready(): boolean {
    return this.all.every(({ engines }) => engines.ready);
  }

  /** Every key is compared, so the time tells nothing of any. */
  holderOf(token: string): Tenant | undefined {
    const given = digest(token);
    return this.#keys.filter((key) => timingSafeEqual(key.digest, given))[0]?.tenant;
  }

  isMetricsToken(token: string): boolean {
    return this.#metricsKey !== undefined && timingSafeEqual(this.#metricsKey, digest(token));
  }

  /** One engine shows that ops can run. The other tenants get theirs when they first need one. */
  async start(): Promise<void> {
    await this.all[0]!.engines.start();
    await Promise.all(this.all.map(({ functions }) => functions.start()));
  }

  close(): void {
    for (const tenant of this.all) tenant.close();
  }

  #addMetricsToken(token: string): void {
    if (this.anonymous) throw new Error('--metrics-token needs --token or --tokens-file, or anyone can read /metrics.');
    if (this.holderOf(token)) throw new Error("--metrics-token must differ from every tenant's token.");
    this.#metricsKey = digest(token);
  }
}

function onlyTenant({ token, bucket }: Config, schemes: readonly string[]): TenantDescription {
  const buckets = [...bucket, ...schemes.map((scheme) => `${scheme}://`)];
  return { name: 'default', tokens: token === undefined ? [] : [token], buckets, limits: {} };
}

/** A listed tenant has a folder of its own, and the only tenant has the whole. */
async function makeFolder(dataDir: string, tenant: string | undefined): Promise<Folder> {
  const path = tenant ? join(dataDir, 'tenants', tenant) : dataDir;
  await mkdir(path, { recursive: true }).catch(({ message }: Error) => {
    throw new Error(`--data-dir is not a folder, and can't be made one (${message})`);
  });
  return new Folder(path, tenant ? "the tenant's folder in --data-dir" : '--data-dir');
}
