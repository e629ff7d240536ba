/** The safetensors format, for float32 alone. */

import type { Bytes } from "./bundle.js";

export interface Stored {
  data: Float32Array;
  dims: readonly number[];
}

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

/** The tensors are views of `bytes`, in the order in which they lie there. */
export function parse(bytes: Bytes) {
  const whole = bytes.byteOffset % 4 ? new Uint8Array(bytes) : bytes; // A Buffer's slice is no copy.
  const start = 8 + Number(new DataView(whole.buffer, whole.byteOffset).getBigUint64(0, true));
  const { __metadata__, ...header } = JSON.parse(
    new TextDecoder().decode(whole.subarray(8, start)),
  );
  const entries = Object.entries<Entry>(header);
  entries.sort(([, a], [, b]) => a.data_offsets[0] - b.data_offsets[0]);
  const tensors = new Map<string, Stored>();
  for (const [name, { dtype, shape, data_offsets }] of entries) {
    const [first, end] = data_offsets;
    if (dtype !== "F32" || start + end > whole.length) throw new Error(`${name} is damaged`);
    const data = new Float32Array(
      whole.buffer,
      whole.byteOffset + start + first,
      (end - first) / 4,
    );
    tensors.set(name, { data, dims: shape });
  }
  return { tensors, metadata: (__metadata__ ?? {}) as Record<string, string> };
}

export function serialize(tensors: Map<string, Stored>, metadata: Record<string, string>): Bytes {
  const header: Record<string, unknown> = { __metadata__: metadata };
  let size = 0;
  for (const [name, { data, dims }] of tensors) {
    header[name] = { dtype: "F32", shape: dims, data_offsets: [size, size + data.byteLength] };
    size += data.byteLength;
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  let at = 8 + Math.ceil(text.length / 8) * 8;
  const bytes = new Uint8Array(at + size).fill(0x20, 8, at);
  new DataView(bytes.buffer).setBigUint64(0, BigInt(at - 8), true);
  bytes.set(text, 8);
  for (const { data } of tensors.values()) {
    new Float32Array(bytes.buffer, at).set(data);
    at += data.byteLength;
  }
  return bytes;
}
