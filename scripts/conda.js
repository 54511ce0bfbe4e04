import { execFileSync } from 'node:child_process';
import { createHash } from 'node:crypto';
import { existsSync, mkdirSync } from 'node:fs';
import { homedir } from 'node:os';
import { join } from 'node:path';

export const cache = join(process.env.XDG_CACHE_HOME ?? join(homedir(), '.cache'), 'eagerd');

/** What the checks and benchmarks take from conda-forge. CI installs them ahead, in this order. */
export const environments = {
  nodeLts: ['nodejs=26'],
  // PyTorch's exporters need the last two.
  peers: ['python=3.12', 'tensorflow-cpu=2.19', 'pytorch-cpu=2.10', 'onnx=1.20', 'onnxscript=0.5'],
  safetensors: ['python=3.12', 'pytorch-cpu=2.10', 'safetensors'],
  triton: ['python=3.12', 'tritonclient', 'gevent', 'geventhttpclient'],
  compose: ['docker-compose=5'],
  scikitLearn: ['python=3.12', 'skl2onnx=1.20', 'scikit-learn=1.9', 'onnx=1.20'],
  kubernetes: ['etcd=3.4', 'kubernetes-server=1.34', 'kubernetes-client=1.34'],
  seaweedfs: ['seaweedfs=4.18'],
  onnx: ['onnx=1.22'],
  lavapipe: ['mesa-lavapipe=26.2', 'libvulkan-loader'],
  lychee: ['lychee=0.23'],
};

/** Installs packages from conda-forge with micromamba, once, and returns their folder. */
export function folderWith(packages) {
  const prefix = join(cache, createHash('sha256').update(packages.join()).digest('hex').slice(0, 12));
  const installed = join(prefix, '.installed');
  if (existsSync(installed)) return prefix;

  console.error(`Installing ${packages.join(' ')} from conda-forge into ${prefix}`);
  mkdirSync(cache, { recursive: true });
  // Python compiles the modules that it imports, which are few of those installed.
  const options = [
    '--yes',
    '--quiet',
    '--no-pyc',
    '--override-channels',
    '--channel',
    'conda-forge',
    '--prefix',
    prefix,
  ];
  const script = 'test -e "$0" || { micromamba create "$@" && touch "$0"; }';
  // Processes that run side by side may want the same packages.
  const lock = process.platform === 'linux' ? ['flock', join(cache, 'conda.lock')] : [];
  const [program, ...words] = [...lock, 'sh', '-c', script, installed, ...options, ...packages];
  execFileSync(program, words, { stdio: ['ignore', 2, 2], timeout: 900_000 });
  return prefix;
}

export function pythonWith(packages) {
  return join(folderWith(packages), 'bin', 'python');
}
