/** Looks over a message's bytes before they are decoded, because two bytes may decode to an object of hundreds. */
import { ScalarType, type DescField, type DescMessage } from '@bufbuild/protobuf';
import { BinaryReader, WireType } from '@bufbuild/protobuf/wire';
import { exhausted, invalid } from '../../protocol/errors.js';

/** Generous guesses at what the heap holds for each. The data of a `bytes` field is shared, and costs nothing. */
const heapBytes = { message: 300, text: 100, integer: 32, float: 16 };
const maximumHeapBytes = 2 ** 30;

/** What the protobuf library in ONNX Runtime reads. */
const maximumDepth = 100;

const scalarWireTypes = new Map([
  [ScalarType.FLOAT, WireType.Bit32],
  [ScalarType.DOUBLE, WireType.Bit64],
  [ScalarType.STRING, WireType.LengthDelimited],
  [ScalarType.BYTES, WireType.LengthDelimited],
]);

function wireTypeOf({ message, scalar }: DescField): WireType {
  return message ? WireType.LengthDelimited : ((scalar && scalarWireTypes.get(scalar)) ?? WireType.Varint);
}

function packedCost(wireType: WireType, bytes: Uint8Array): number {
  if (wireType !== WireType.Varint) return (bytes.length / (wireType === WireType.Bit32 ? 4 : 8)) * heapBytes.float;
  let count = 0;
  for (let offset = 0; offset < bytes.length && count <= maximumHeapBytes / heapBytes.integer; offset++)
    if (bytes[offset]! < 0x80) count++;
  return count * heapBytes.integer;
}

/** Throws an EagerError for a message that is too deep or too costly, and any other for one that is malformed. */
export function survey(root: DescMessage, whole: Uint8Array): void {
  let total = 0;
  function walk({ fields }: DescMessage, bytes: Uint8Array, depth: number): void {
    if (depth >= maximumDepth) throw invalid("The model's graphs or types are nested too deeply.");
    for (const reader = new BinaryReader(bytes); reader.pos < reader.len;) {
      const [number, found] = reader.tag();
      const field = fields.find((candidate) => candidate.number === number);
      const expected = field && wireTypeOf(field);
      if (!field) {
        reader.skip(found, number);
      } else if (found === expected && field.message) {
        total += heapBytes.message;
        walk(field.message, reader.bytes(), depth + 1);
      } else if (found === expected) {
        const { length } = reader.skip(found);
        if (found === WireType.LengthDelimited)
          total += heapBytes.text + (field.scalar === ScalarType.STRING ? length : 0);
        else total += found === WireType.Varint ? heapBytes.integer : heapBytes.float;
      } else if (found === WireType.LengthDelimited && field.fieldKind === 'list') {
        total += packedCost(expected!, reader.bytes());
      } else {
        throw new Error(`The field ${field.name} has the wire type ${found}.`);
      }
      if (total > maximumHeapBytes) {
        throw exhausted('The model has too many nodes, strings or listed numbers. Store large weights as raw data.');
      }
    }
  }
  walk(root, whole, 0);
}
