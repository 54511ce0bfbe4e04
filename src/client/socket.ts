/** The little of a WebSocket that the client needs, from `ws` on Node and from the platform elsewhere. */
import type { WebSocket } from 'ws';
import { EagerError } from '../protocol/errors.js';
import { fragmentsOf, join, streamProtocol, tokenProtocolPrefix, totalLength } from '../protocol/frames.js';
import { withWholeFrames } from '../protocol/whole-frames.js';

export interface Socket {
  /** Has finished with the parts by the time it returns. */
  send(message: string | Uint8Array[]): void;
  close(): void;
  onMessage(listener: (message: string | Uint8Array[]) => void): void;
  onClose(listener: (why: string) => void): void;
}

interface Platform {
  socket: WebSocket;
  sendParts: (parts: Uint8Array[]) => void;
}

/** How long the buffer of an upload is kept for the next one. */
const spareMilliseconds = 1000;

const onNode = typeof process === 'object' && typeof process.versions === 'object' && 'node' in process.versions;

export async function openSocket(url: URL, token: string | undefined): Promise<Socket> {
  const { socket, sendParts } = onNode ? await connectOnNode(url, token) : connectInBrowser(url, token);
  await new Promise((resolve, reject) => {
    socket.addEventListener('open', resolve);
    socket.addEventListener('error', () => reject(new EagerError('UNAVAILABLE', `No stream opened at ${url.origin}.`)));
  });
  return {
    send: (message) => (typeof message === 'string' ? socket.send(message) : sendParts(message)),
    close: () => socket.close(),
    onMessage: (listener) =>
      socket.addEventListener('message', ({ data }) =>
        listener(data instanceof ArrayBuffer ? [new Uint8Array(data)] : (data as string | Uint8Array[])),
      ),
    onClose: (listener) => socket.addEventListener('close', ({ code, reason }) => listener(reason || `code ${code}`)),
  };
}

async function connectOnNode(url: URL, token: string | undefined): Promise<Platform> {
  // Loaded only now, because `ws` loads a native helper, and the other opens a port.
  const [{ WebSocket }, { keepFreedBuffers }] = await Promise.all([import('ws'), import('../protocol/discard.js')]);
  keepFreedBuffers();
  const socket = new WebSocket(url, {
    headers: token === undefined ? {} : { authorization: `Bearer ${token}` },
    maxPayload: 0,
    perMessageDeflate: false,
    // Masks keep a page's script from choosing the bytes on the wire, which a Node process can do anyway. With a mask
    // of zeros, neither end passes over the payload.
    generateMask: (mask) => mask.fill(0),
  });
  withWholeFrames(socket).binaryType = 'fragments';

  // The caller's bytes are copied, to the buffer of the last upload if it is free: fresh memory costs more than the copy.
  let spare: ArrayBuffer | undefined;
  const expiry = setTimeout(() => (spare = undefined), spareMilliseconds).unref();
  const sendParts = (parts: Uint8Array[]): void => {
    const [head, ...payload] = fragmentsOf(parts);
    socket.send(head!, { fin: payload.length === 0 });
    if (payload.length === 0) return;
    const length = totalLength(payload);
    const buffer = spare && spare.byteLength >= length ? spare : new ArrayBuffer(length);
    spare = undefined;
    socket.send(join(payload, new Uint8Array(buffer, 0, length)), () => {
      spare = buffer;
      expiry.refresh();
    });
  };
  return { socket, sendParts };
}

function connectInBrowser(url: URL, token: string | undefined): Platform {
  const platform = globalThis as unknown as { WebSocket: typeof WebSocket };
  const encoded = token && btoa(token).replaceAll('+', '-').replaceAll('/', '_').replaceAll('=', '');
  const socket = new platform.WebSocket(url, encoded ? [streamProtocol, tokenProtocolPrefix + encoded] : []);
  socket.binaryType = 'arraybuffer';
  return { socket, sendParts: (parts) => socket.send(join(parts)) };
}
