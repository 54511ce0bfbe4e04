/** Asks an engine what ONNX's inference makes of a model's outputs. */
import { createHash } from 'node:crypto';
import { LRUCache } from 'lru-cache';
import type { ModelProto } from 'onnx-buf';
import { dtypeOfOnnxNumber } from '../../protocol/dtypes.js';
import type { Dimension } from '../../protocol/ports.js';
import type { HostTensor } from '../../protocol/tensor.js';
import { ask, type Device } from '../devices/device.js';
import { allValueNames, namer } from '../onnx/graphs.js';
import { changed } from '../onnx/messages.js';
import { encodeProto, nodeProto, untyped } from '../onnx/protos.js';

export interface Inference {
  readonly outputs: readonly {
    /** ONNX's number for its dtype, and 0 when it is no tensor. */
    readonly elementType: number;
    readonly shape: readonly Dimension[] | undefined;
  }[];
  /** The one output, if it was evaluated. */
  readonly value: HostTensor | undefined;
}

const answers = new LRUCache<string, Inference>({
  maxSize: 2 ** 25,
  sizeCalculation: ({ outputs, value }) => 512 * (1 + outputs.length) + 8 * (value?.data.length ?? 0),
});

/** A model with no inputs is also evaluated, if its one output has no more elements than `upTo`. */
export async function infer(device: Device, model: ModelProto, upTo = 0): Promise<Inference> {
  const bytes = encodeProto(model);
  const key = `${upTo} ${createHash('sha256').update(bytes).digest('base64')}`;
  const known = answers.get(key);
  if (known) return known;

  const { inferred, value } = await ask(device, { kind: 'inspect', bytes, upTo });
  const unclear = inferred.flatMap(({ elementType, sizes }, position) =>
    sizes.length === 0 && dtypeOfOnnxNumber(elementType) && !value ? position : [],
  );
  const scalars = new Set(unclear.length > 0 ? await scalarsAmong(device, model, unclear) : []);
  const outputs = inferred.map(({ elementType, sizes }, position) => ({
    elementType,
    shape: value?.shape ?? (sizes.length > 0 || scalars.has(position) ? sizes : undefined),
  }));
  const answer = { outputs, value };
  answers.set(key, answer);
  return answer;
}

/** The runtime reports a scalar and an unknown rank alike. The length of an output's Shape tells them apart. */
async function scalarsAmong(device: Device, model: ModelProto, positions: readonly number[]): Promise<number[]> {
  const graph = model.graph!;
  const fresh = namer(allValueNames(graph));
  const shapes = positions.map((position) => nodeProto('Shape', [graph.output[position]!.name], [fresh('shape')]));
  const output = [...shapes.map((node) => untyped(node.output[0]!)), ...graph.output];
  const probe = changed(model, { graph: changed(graph, { node: [...graph.node, ...shapes], output }) });
  const { inferred } = await ask(device, { kind: 'inspect', bytes: encodeProto(probe), upTo: 0 });
  return positions.filter((_, index) => inferred[index]!.sizes[0] === 0);
}
