import type { Provider } from '../engine/wire.js';

/** An engine runs what callers send it, so it sees none of the server's variables but these. */
const passedOn = {
  always: ['PATH', 'LD_LIBRARY_PATH', 'GLIBC_TUNABLES', 'SystemRoot'],
  cuda: ['CUDA_VISIBLE_DEVICES', 'CUDA_DEVICE_ORDER', 'CUDA_CACHE_PATH', 'NVIDIA_TF32_OVERRIDE'],
  webgpu: ['VK_DRIVER_FILES', 'VK_ICD_FILENAMES', 'MESA_VK_DEVICE_SELECT', 'XDG_DATA_DIRS', 'XDG_RUNTIME_DIR'],
};

export function engineEnvironment(provider: Provider | undefined): NodeJS.ProcessEnv {
  const names = [...passedOn.always, ...(provider ? passedOn[provider] : [])];
  return {
    // Otherwise CUDA multiplies float32 with ten bits of precision.
    ...(provider === 'cuda' && { NVIDIA_TF32_OVERRIDE: '0' }),
    ...Object.fromEntries(names.filter((name) => name in process.env).map((name) => [name, process.env[name]])),
    ORT_DISABLE_TELEMETRY: '1',
  };
}
