import { measureEagerd } from './eagerd.js';
import { pythonPeer } from './python-peer.js';

/** Each takes workloads by name, and gives `{ versions, rounds }` with the seconds per run of those that it has. */
export const systems = {
  eagerd: measureEagerd,
  tensorflow: pythonPeer('tensorflow_remote.py'),
  pytorch: pythonPeer('pytorch_rpc.py'),
};
