/** Applies deploy/kubernetes to a real control plane, and starts a server from each pod that it makes. */
import { randomUUID } from 'node:crypto';
import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { serveOptions } from '../../dist/server/config.js';
import { eventually, M, MM } from '../support.js';
import { imageEnv, loopbackFor, meet, startContainer, taskName, temporaryFolder } from './containers.js';
import { startControlPlane } from './control-plane.js';

const manifests = fileURLToPath(new URL('../../deploy/kubernetes', import.meta.url));
const kubectl = await startControlPlane(t, 'eagerd');
const get = async (...what) => JSON.parse((await kubectl('get', ...what, '--output=json')).stdout);
const apply = (folder) => kubectl('apply', '--kustomize', folder, '--validate=strict', '--warnings-as-errors');
const nameOf = ({ metadata }) => metadata.name;
const hostOf = ({ spec }) => `${spec.hostname}.${spec.subdomain}`;

const podsWhen = (count) =>
  eventually(async () => {
    const { items } = await get('pods');
    return items.length === count ? items : sleep(200);
  }, `${count} pods`);

/** A copy of the manifests, with a `[file, from, to]` for each change. */
function edited(t, ...changes) {
  const folder = temporaryFolder(t);
  cpSync(manifests, folder, { recursive: true });
  for (const [file, from, to] of changes) {
    writeFileSync(join(folder, file), readFileSync(join(folder, file), 'utf8').replace(from, to));
  }
  return folder;
}

// `enforce` judges only pods, and `warn` also the template that they will come from.
const restricted = ['enforce', 'warn'].map((mode) => `pod-security.kubernetes.io/${mode}=restricted`);
await kubectl('create', 'namespace', 'eagerd');
await kubectl('label', 'namespace', 'eagerd', ...restricted);
await apply(manifests);
const pods = await podsWhen(3);

t.test('the manifests are accepted, and hold no token', async (t) => {
  const { items } = await get('statefulsets,services,configmaps,secrets,poddisruptionbudgets,persistentvolumeclaims');
  t.strictSame(
    items.map((item) => `${item.kind} ${nameOf(item)}`),
    [
      'StatefulSet eagerd',
      'Service eagerd',
      'Service eagerd-tasks',
      'ConfigMap eagerd-cluster',
      'PodDisruptionBudget eagerd',
      ...pods.map((pod) => `PersistentVolumeClaim data-${nameOf(pod)}`),
    ],
  );
  t.strictSame(pods.map(nameOf), ['eagerd-0', 'eagerd-1', 'eagerd-2'], 'all are made although none is ready');
  const budget = await eventually(async () => {
    const { status, spec } = await get('poddisruptionbudget/eagerd');
    return status.expectedPods === 3 && { ...status, ...spec };
  });
  t.has(budget, { maxUnavailable: 1, desiredHealthy: 2 });
  t.equal(pods[0].status.qosClass, 'Guaranteed');
});

t.test('both Services lead to the port of every pod, and the description lists their names', async (t) => {
  const [callers, tasks] = (await get('services')).items;
  t.not(callers.spec.clusterIP, 'None');
  t.has(tasks.spec, { clusterIP: 'None', publishNotReadyAddresses: true });
  t.equal(pods[0].spec.subdomain, nameOf(tasks));
  for (const { spec } of [callers, tasks]) {
    const selector = Object.entries(spec.selector).map((pair) => pair.join('='));
    t.strictSame((await get('pods', `--selector=${selector}`)).items.map(nameOf), pods.map(nameOf));
    const port = pods[0].spec.containers[0].ports.find(({ name }) => name === spec.ports[0].targetPort);
    t.equal(port.containerPort, Number(imageEnv.EAGERD_PORT));
  }
  const { data } = await get('configmap/eagerd-cluster');
  t.strictSame(JSON.parse(data['cluster.json']), {
    worker: pods.map((pod) => `${hostOf(pod)}:${imageEnv.EAGERD_PORT}`),
  });
});

t.test('a pod has time to drain, and says where its metrics are', async (t) => {
  const { metadata, spec } = pods[0];
  const [{ lifecycle, ports }] = spec.containers;
  const drainSeconds = serveOptions.find(({ long }) => long === '--drain-seconds').defaultValue;
  t.ok(spec.terminationGracePeriodSeconds > lifecycle.preStop.sleep.seconds + drainSeconds + 2);
  t.equal(metadata.annotations['prometheus.io/port'], String(ports[0].containerPort));
});

t.test('a broken manifest is rejected', async (t) => {
  const dryRun = ['--dry-run=server', '--validate=strict', '--warnings-as-errors'];
  for (const [from, to, stderr] of [
    ['readinessProbe', 'readynessProbe', /unknown field .*readynessProbe/],
    ['maxSkew: 1', 'maxSkew: 0', /maxSkew: Invalid value/],
    ['allowPrivilegeEscalation: false', 'allowPrivilegeEscalation: true', /violate PodSecurity "restricted/],
  ]) {
    const folder = edited(t, ['stateful-set.yaml', from, to]);
    await t.rejects(kubectl('apply', '--kustomize', folder, ...dryRun), { stderr });
  }
  const spec = { ...pods[0].spec, securityContext: { runAsUser: 0 } };
  await t.rejects(kubectl('create', { apiVersion: 'v1', kind: 'Pod', metadata: { name: 'root' }, spec }), {
    stderr: /forbidden: violates PodSecurity "restricted/,
  });
});

t.test("the pods' arguments, variables and volumes start a cluster, which scales with no restart", async (t) => {
  const literals = ['token', 'metrics-token'].map((key) => `--from-literal=${key}=${randomUUID()}`);
  await kubectl('create', 'secret', 'generic', 'eagerd', ...literals);
  const network = await loopbackFor([...pods.map(hostOf), 'eagerd-3.eagerd-tasks']);
  const configFolder = temporaryFolder(t);

  async function project(configMap) {
    const { data } = await get('configmap', configMap);
    for (const [name, text] of Object.entries(data)) writeFileSync(join(configFolder, name), network.swap(text));
  }

  async function valueOf(pod, { value, valueFrom: { fieldRef, secretKeyRef } = {} }) {
    if (fieldRef) return fieldRef.fieldPath.split('.').reduce((object, key) => object[key], pod);
    return secretKeyRef ? atob((await get('secret', secretKeyRef.name)).data[secretKeyRef.key]) : value;
  }

  /** Does the kubelet's part. */
  async function start(pod) {
    const [container] = pod.spec.containers;
    const [env, mounts] = [{}, {}];
    for (const variable of container.env) env[variable.name] = await valueOf(pod, variable);
    for (const { name, mountPath, subPath } of container.volumeMounts) {
      t.notOk(subPath);
      const { configMap } = pod.spec.volumes.find((volume) => volume.name === name);
      if (configMap) await project(configMap.name);
      mounts[mountPath] = configMap ? configFolder : temporaryFolder(t);
    }
    const task = await startContainer(t, network, { host: hostOf(pod), args: container.args, env, mounts });
    for (const { httpGet } of [container.startupProbe, container.readinessProbe, container.livenessProbe]) {
      t.equal(httpGet.port, container.ports[0].name);
      t.equal((await fetch(task.url + httpGet.path)).status, 200, `${httpGet.path} needs no token`);
    }
    t.equal((await fetch(`${task.url}/v1/task`)).status, 401);
    const headers = { authorization: `Bearer ${env.EAGERD_METRICS_TOKEN}` };
    t.equal((await fetch(`${task.url}/metrics`, { headers })).status, 200);
    t.equal((await task.call('GET', '/v1/task')).name, taskName(nameOf(pod).split('-').at(-1)));
    return task;
  }

  const tasks = [];
  for (const pod of pods.toReversed()) tasks.push(await start(pod));
  await meet(tasks);
  t.strictSame((await tasks[0].op('MatMul', [M, M])).outputs[0].data, MM);

  await apply(
    edited(t, ['kustomization.yaml', 'count: 3', 'count: 4'], ['cluster.json', ']', ', "eagerd-3.eagerd-tasks:8080"]']),
  );
  const grown = await podsWhen(4);
  const revisions = grown.map(({ metadata }) => metadata.labels['controller-revision-hash']);
  t.equal(new Set(revisions).size, 1, 'the first three need no replacing');
  await meet([...tasks, await start(grown[3])]);

  await apply(manifests);
  const uidOf = ({ metadata }) => metadata.uid;
  t.strictSame((await podsWhen(3)).map(uidOf), pods.map(uidOf));
  await project('eagerd-cluster');
  await meet(tasks);
});
