/** Sends lists of commands to a session through any task, and tells how each ended. */
import { once } from 'node:events';
import WebSocket from 'ws';

/** The connection to the task that a request entered through broke, so there is no telling what ran. */
const broken = (entry) => ({ code: 'BROKEN', message: `The connection to ${entry.name} broke.` });

export const request = (entry, ...parameters) => entry.call(...parameters).catch(() => ({ error: broken(entry) }));

/** Each gives `run(entry, commands)`, which resolves to `{ results, errors }`, and `end()`. */
export const transports = {
  rest: (path) => ({
    async run(entry, commands) {
      const { results = [], error } = await request(entry, 'POST', `${path}/commands`, { commands });
      return { results, errors: error ? [error] : [] };
    },
    end() {},
  }),

  stream(path) {
    const sockets = new Map();
    const waiting = new Map();
    let nextId = 0;

    async function open(entry) {
      const socket = new WebSocket(`ws://${entry.address}${path}/stream`);
      /** What a task that passes the stream on says before it ends it. */
      let farewell;
      const closed = new Promise((resolve) => {
        socket.on('unexpected-response', async (_, response) => {
          const body = await response.toArray().catch(() => undefined);
          resolve(body ? JSON.parse(Buffer.concat(body)).error : broken(entry));
          socket.terminate();
        });
        socket.on('close', (code, why) =>
          resolve(farewell ?? (code === 1006 ? broken(entry) : { code: 'CLOSED', message: String(why) })),
        );
      }).finally(() => sockets.delete(entry));
      socket.on('error', () => {});
      socket.on('message', (frame) => {
        for (const reply of JSON.parse(frame)) {
          if (reply.id === undefined) farewell = reply.error;
          else waiting.get(reply.id)(reply);
        }
      });
      await once(socket, 'open').catch(() => closed);
      return { socket, closed };
    }

    return {
      async run(entry, commands) {
        const stream = sockets.get(entry) ?? (await open(entry));
        const numbered = commands.map((command) => ({ ...command, id: nextId++ }));
        const replies = numbered.map(({ id }) => new Promise((resolve) => waiting.set(id, resolve)));
        if (stream.socket.readyState === WebSocket.OPEN) {
          sockets.set(entry, stream);
          stream.socket.send(JSON.stringify(numbered));
        }
        void stream.closed.then((error) => numbered.forEach(({ id }) => waiting.get(id)?.({ error })));
        const outcomes = await Promise.all(replies);
        waiting.clear();
        return { results: outcomes.map(({ result }) => result), errors: outcomes.flatMap(({ error }) => error ?? []) };
      },
      end: () => sockets.forEach(({ socket }) => socket.terminate()),
    };
  },
};
