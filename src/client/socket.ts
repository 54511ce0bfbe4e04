/** The little of a WebSocket that the client needs, from `ws` on Node and from the platform elsewhere. */
import type { WebSocket } from 'ws';
import { fragmentsOf, join, streamProtocol, tokenProtocolPrefix } from '../protocol/frames.js';
import { withWholeFrames } from '../protocol/whole-frames.js';

export type Frame = string | Uint8Array[];

export interface Socket {
  /** The parts may be in use until the server has them all. */
  send(frame: Frame): void;
  /** Either way, its listeners hear no more. */
  close(isBroken: boolean): void;
  /** Rises with whatever arrives. A browser tells only of whole messages. */
  readonly heard: number;
}

interface Listeners {
  onFrame(frame: Frame): void;
  /** Also for a socket that never opened. */
  onClose(code: number, reason: string): void;
}

export type Dialer = (url: URL, token: string | undefined, listeners: Listeners) => Socket;

interface Platform {
  socket: WebSocket;
  sendParts: (parts: Uint8Array[]) => void;
  bytesRead: () => number;
  drop: () => void;
}

const onNode = typeof process === 'object' && typeof process.versions === 'object' && 'node' in process.versions;

export async function loadDialer(): Promise<Dialer> {
  const connect = onNode ? await loadForNode() : connectInBrowser;
  return (url, token, given) => {
    const { socket, sendParts, bytesRead, drop } = connect(url, token);
    let listeners: Listeners | undefined = given;
    let messages = 0;
    // `close` follows.
    socket.addEventListener('error', () => {});
    socket.addEventListener('close', ({ code, reason }) => listeners?.onClose(code, reason));
    socket.addEventListener('message', ({ data }) => {
      messages++;
      listeners?.onFrame(data instanceof ArrayBuffer ? [new Uint8Array(data)] : (data as Frame));
    });
    return {
      send: (frame) => (typeof frame === 'string' ? socket.send(frame) : sendParts(frame)),
      close(isBroken) {
        listeners = undefined;
        if (isBroken) drop();
        else socket.close();
      },
      get heard() {
        return messages + bytesRead();
      },
    };
  };
}

async function loadForNode(): Promise<typeof connectInBrowser> {
  // Loaded only now, because `ws` loads a native helper, and the other opens a port.
  const [{ WebSocket }, { keepFreedBuffers }] = await Promise.all([import('ws'), import('../protocol/discard.js')]);
  keepFreedBuffers();
  return (url, token) => {
    const socket = new WebSocket(url, {
      headers: token === undefined ? {} : { authorization: `Bearer ${token}` },
      maxPayload: 0,
      perMessageDeflate: false,
      // Masks keep a page's script from choosing the bytes on the wire, which a Node process can do anyway. With a mask
      // of zeros, neither end passes over the payload.
      generateMask: (mask) => mask.fill(0),
    });
    let wire: { bytesRead: number } | undefined;
    socket.once('upgrade', (response) => (wire = response.socket));
    withWholeFrames(socket).binaryType = 'fragments';
    const sendParts = (parts: Uint8Array[]): void => {
      const fragments = fragmentsOf(parts);
      for (const [at, fragment] of fragments.entries()) socket.send(fragment, { fin: at === fragments.length - 1 });
    };
    return { socket, sendParts, bytesRead: () => wire?.bytesRead ?? 0, drop: () => socket.terminate() };
  };
}

function connectInBrowser(url: URL, token: string | undefined): Platform {
  const platform = globalThis as unknown as { WebSocket: typeof WebSocket };
  const encoded = token && btoa(token).replaceAll('+', '-').replaceAll('/', '_').replaceAll('=', '');
  const socket = new platform.WebSocket(url, encoded ? [streamProtocol, tokenProtocolPrefix + encoded] : []);
  socket.binaryType = 'arraybuffer';
  return { socket, sendParts: (parts) => socket.send(join(parts)), bytesRead: () => 0, drop: () => socket.close() };
}
