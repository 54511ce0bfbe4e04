/** As `Map.prototype.getOrInsertComputed`, which Node 20 lacks. */
export function getOrInsert<Key, Value>(
  map: { get(key: Key): Value | undefined; set(key: Key, value: NoInfer<Value>): unknown },
  key: Key,
  make: () => NoInfer<Value>,
): Value {
  let value = map.get(key);
  if (value === undefined) map.set(key, (value = make()));
  return value;
}

const numbers = new WeakMap<object, number>();
let numberCount = 0;

/** A number that is this object's alone, so that its identity can be part of a key that is text. */
export function numberOf(object: object): number {
  let number = numbers.get(object);
  if (number === undefined) numbers.set(object, (number = numberCount++));
  return number;
}
