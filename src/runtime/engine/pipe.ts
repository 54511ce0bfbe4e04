/**
 * The pipe between the server and an engine. A message is two uint32 lengths, a JSON list of items, and the bytes of
 * the tensors in those items. A large tensor has a payload to itself, which its receiver keeps with no further copy.
 */
import { largeBytes } from '../../protocol/discard.js';
import type { Dtype } from '../../protocol/dtypes.js';
import { Intake } from '../../protocol/intake.js';
import { bytesOf, viewAs, type HostTensor, type Shape } from '../../protocol/tensor.js';

export interface WireTensor {
  dtype: Dtype;
  shape: Shape;
  strings?: string[];
  range?: [offset: number, length: number];
}

export const requestDescriptor = 3;
export const replyDescriptor = 4;

const headerBytes = 8;
const noBytes = Buffer.alloc(0);

export class MessageWriter<Item> {
  #items: Item[] = [];
  #payload: Uint8Array[] = [];
  #payloadLength = 0;

  /** Called just before the items are written, and may still change them. */
  beforeFlush: (() => void) | undefined;

  constructor(private readonly write: (bytes: Uint8Array) => void) {}

  get size(): number {
    return this.#items.length;
  }

  /** The item that was added last, while it has not been written. */
  get last(): Item | undefined {
    return this.#items.at(-1);
  }

  add(item: Item): void {
    this.#items.push(item);
  }

  addWithTensor({ dtype, shape, data }: HostTensor, itemWith: (tensor: WireTensor) => Item): void {
    if (Array.isArray(data)) {
      // Alone in its message, a tensor of strings is sure to fit one of V8's.
      this.flush();
      this.add(itemWith({ dtype, shape, strings: data }));
      return this.flush();
    }
    const large = data.byteLength >= largeBytes;
    if (large) this.flush();
    this.add(itemWith({ dtype, shape, range: [this.#payloadLength, data.byteLength] }));
    this.#payload.push(bytesOf(data));
    this.#payloadLength += data.byteLength;
    if (this.#payloadLength >= largeBytes) this.flush();
  }

  flush(): void {
    if (this.#items.length === 0) return;
    this.beforeFlush?.();
    const [items, payload, payloadLength] = [this.#items, this.#payload, this.#payloadLength];
    this.#items = [];
    this.#payload = [];
    this.#payloadLength = 0;

    const json = JSON.stringify(items);
    const jsonLength = Buffer.byteLength(json);
    const apart = payload.length === 1 && payloadLength >= largeBytes;
    const message = Buffer.allocUnsafe(headerBytes + jsonLength + (apart ? 0 : payloadLength));
    message.writeUInt32LE(jsonLength, 0);
    message.writeUInt32LE(payloadLength, 4);
    let offset = headerBytes + message.write(json, headerBytes);
    for (const bytes of apart ? [] : payload) {
      message.set(bytes, offset);
      offset += bytes.byteLength;
    }
    this.write(message);
    if (apart) this.write(payload[0]!);
  }
}

type Receive<Item> = (items: Item[], payload: Buffer) => void;

export class MessageReader<Item> extends Intake {
  constructor(receive: Receive<Item>) {
    super(messageParts(receive));
  }
}

function* messageParts<Item>(receive: Receive<Item>): Generator<Buffer, never> {
  const header = Buffer.alloc(headerBytes);
  for (;;) {
    yield header;
    const json = Buffer.allocUnsafe(header.readUInt32LE(0));
    yield json;
    const payloadLength = header.readUInt32LE(4);
    const payload = payloadLength === 0 ? noBytes : Buffer.allocUnsafeSlow(payloadLength);
    if (payloadLength > 0) yield payload;
    receive(JSON.parse(json.toString()) as Item[], payload);
  }
}

/** The result owns its buffer, so that it keeps no other tensor's bytes alive. */
export function tensorFromWire({ dtype, shape, strings, range }: WireTensor, payload: Buffer): HostTensor {
  if (dtype === 'string') return { dtype, shape, data: strings! };
  const [offset, length] = range!;
  const whole = length > 0 && length === payload.length;
  return {
    dtype,
    shape,
    data: viewAs(dtype, whole ? payload : new Uint8Array(payload.subarray(offset, offset + length))),
  };
}

export function bytesIn(tensor: WireTensor, payload: Buffer): Uint8Array {
  return tensorFromWire(tensor, payload).data as Uint8Array;
}
