// The reverse of wire.py: references become typed arrays again.

const ARRAY_TYPES = { f4: Float32Array, i4: Int32Array, u1: Uint8Array };

export function unpack(value, bytes) {
  if (value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map((item) => unpack(item, bytes));
  if (value.$ === "runs") return expandRuns(value);
  if (value.$) return new ARRAY_TYPES[value.$](bytes.buffer.slice(bytes.byteOffset + value.from, bytes.byteOffset + value.to));
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, unpack(item, bytes)]));
}

function expandRuns({ steps, counts }) {
  const numbers = new Int32Array(counts.reduce((sum, count) => sum + count, 0));
  let place = 0;
  let number = 0;
  steps.forEach((step, run) => {
    for (let i = 0; i < counts[run]; i++) numbers[place++] = number += step;
  });
  return numbers;
}
