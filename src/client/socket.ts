/** The little of a WebSocket that the client needs, from `ws` on Node and from the platform elsewhere. */
import type { WebSocket as NodeWebSocket } from 'ws';
import { EagerError } from '../protocol/errors.js';
import { streamProtocol, tokenProtocolPrefix, totalLength } from '../protocol/frames.js';

export interface Socket {
  /** Has finished with the parts by the time it returns. */
  send(message: string | Uint8Array[]): void;
  close(): void;
  onMessage(listener: (message: string | Uint8Array) => void): void;
  onClose(listener: (why: string) => void): void;
}

/** Above this, `ws` sends a frame's parts as fragments, which saves copying them together. */
const fragmentBytes = 64 * 1024;

const onNode = typeof process === 'object' && typeof process.versions === 'object' && 'node' in process.versions;

export async function openSocket(url: URL, token: string | undefined): Promise<Socket> {
  const socket = await (onNode ? connectOnNode(url, token) : connectInBrowser(url, token));
  await new Promise((resolve, reject) => {
    socket.addEventListener('open', resolve);
    socket.addEventListener('error', () => reject(new EagerError('UNAVAILABLE', `No stream opened at ${url.origin}.`)));
  });
  return {
    send(message) {
      if (typeof message === 'string') socket.send(message);
      else if (!onNode || totalLength(message) < fragmentBytes) socket.send(join(message));
      else
        for (const [position, part] of message.entries()) socket.send(part, { fin: position === message.length - 1 });
    },
    close: () => socket.close(),
    onMessage: (listener) =>
      socket.addEventListener('message', ({ data }) =>
        listener(data instanceof ArrayBuffer ? new Uint8Array(data) : (data as string | Uint8Array)),
      ),
    onClose: (listener) => socket.addEventListener('close', ({ code, reason }) => listener(reason || `code ${code}`)),
  };
}

async function connectOnNode(url: URL, token: string | undefined): Promise<NodeWebSocket> {
  // Loaded only now, because `ws` loads a native helper.
  const { WebSocket } = await import('ws');
  const headers = token === undefined ? {} : { authorization: `Bearer ${token}` };
  return new WebSocket(url, { headers, maxPayload: 0, perMessageDeflate: false });
}

function connectInBrowser(url: URL, token: string | undefined): NodeWebSocket {
  const { WebSocket } = globalThis as unknown as { WebSocket: typeof NodeWebSocket };
  const encoded = token && btoa(token).replaceAll('+', '-').replaceAll('/', '_').replaceAll('=', '');
  const socket = new WebSocket(url, encoded ? [streamProtocol, tokenProtocolPrefix + encoded] : []);
  socket.binaryType = 'arraybuffer';
  return socket;
}

function join(parts: readonly Uint8Array[]): Uint8Array {
  const joined = new Uint8Array(totalLength(parts));
  let offset = 0;
  for (const part of parts) {
    joined.set(part, offset);
    offset += part.byteLength;
  }
  return joined;
}
