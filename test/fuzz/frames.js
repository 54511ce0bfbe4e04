/** Messages on the stream that are malformed as JSON, as binary frames, or as WebSocket frames. */
import { Sender } from 'ws';
import { scaler } from '../serving.js';
import { binaryFrame, op, put } from '../support.js';
import { anyCommand, withWorld } from './commands.js';
import { spoiledBytes, spoiledJson, spoiledValue } from './malformed.js';
import { asBytes } from './target.js';

const model = scaler(2);
const payload = Buffer.concat([Buffer.alloc(16, 1), model]);
const inPayload = (dtype, shape, ...bytes) => ({ dtype, shape, bytes });
const withBytes = [
  put('a', inPayload('float32', [2, 2], 0, 16), { id: 1 }),
  op('Add', [inPayload('int64', [1], 8, 8), inPayload('int64', [], 3, 8)], ['b'], { id: 2, fetch: 'bytes' }),
  op('ConstantOfShape', [[2]], ['c'], { attrs: { value: inPayload('bool', [1], 17, 1) } }),
  { type: 'function.import', name: 'd', bytes: [16, model.length], id: 3 },
];

function binaryMessage(random) {
  const message = random.list(1, 2, () => random.pick(withBytes));
  const frame = random.either(
    () => binaryFrame(spoiledValue(random, message) ?? null, payload),
    () => binaryFrame(message, spoiledBytes(random, payload)),
    () => spoiledBytes(random, binaryFrame(message, payload.subarray(0, 16))),
    () =>
      Buffer.concat([
        spoiledBytes(random, binaryFrame(message, payload).subarray(0, 4)),
        binaryFrame(message, payload).subarray(4),
      ]),
  );
  const cuts = [0, ...random.list(0, 2, () => random.pick([0, 2, 4, 8 * random.integer(0, 24)])).sort((a, b) => a - b)];
  return { fragments: cuts.map((start, at) => asBytes(frame.subarray(start, cuts[at + 1]))) };
}

function textMessage(random) {
  const commands = random.list(1, 2, (id) => ({ ...anyCommand(random), id }));
  return { text: spoiledJson(random, random.chance(0.5) ? commands : commands[0]) };
}

/** Only the headers are spoiled. A mask of zeros leaves the rest as it is. */
function wire(random) {
  const frames = random.list(1, 3, () => {
    const opcode = random.pick([1, 1, 2, 2, 0, 8, 9, 10, 3]);
    const data =
      opcode === 2
        ? binaryFrame(withBytes[0], Buffer.alloc(random.pick([16, 70_000])))
        : Buffer.from('{"type":"sync","id":1}');
    const options = { opcode, fin: random.chance(0.8), mask: true, generateMask: (mask) => mask.fill(0) };
    const [head, body] = Sender.frame(data, options);
    return Buffer.concat([random.chance(0.4) ? spoiledBytes(random, head) : head, body]);
  });
  return { wire: asBytes(Buffer.concat(frames)) };
}

export function frameCase(random) {
  if (random.chance(0.2)) return [wire(random)];
  return withWorld([{ messages: random.list(4, 12, () => random.pick([binaryMessage, textMessage])(random)) }]);
}
