// Reads the frames, which are safetensors files, in which the server sends arrays.

const SPANS = "sample/spans/";
const TYPES = {
  BOOL: Uint8Array,
  U8: Uint8Array,
  I8: Int8Array,
  U16: Uint16Array,
  I16: Int16Array,
  U32: Uint32Array,
  I32: Int32Array,
  U64: BigUint64Array,
  I64: BigInt64Array,
  F16: Uint16Array,
  F32: Float32Array,
  F64: Float64Array,
};

function half(bits) {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const sign = bits >> 15 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1 + fraction) * 2 ** (exponent - 15) : fraction * 2 ** -14);
}

/** Strings travel as their bytes, with each one's start and stop there. */
function unpackStrings(arrays) {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  for (const [key, spans] of [...arrays].filter(([key]) => key.startsWith(SPANS))) {
    const name = key.slice(SPANS.length);
    const text = arrays.get(`sample/text/${name}`);
    const data = text ?? arrays.get(`sample/files/${name}`);
    const part = (_, at) => data.subarray(Number(spans[2 * at]), Number(spans[2 * at + 1]));
    const parts = Array.from({ length: spans.length / 2 }, part);
    arrays.set(name, text ? parts.map((bytes) => decoder.decode(bytes)) : parts);
  }
  return arrays;
}

/** The `header`, and `arrays`: a Map of flat values, with 64-bit integers as BigInt. */
export function readFrame(buffer) {
  const size = Number(new DataView(buffer).getBigUint64(0, true));
  const text = new TextDecoder().decode(new Uint8Array(buffer, 8, size));
  const { __metadata__: metadata, ...entries } = JSON.parse(text);
  const arrays = new Map();
  for (const [name, { dtype, data_offsets: bounds }] of Object.entries(entries)) {
    const Type = TYPES[dtype];
    const length = (bounds[1] - bounds[0]) / Type.BYTES_PER_ELEMENT;
    const values = new Type(buffer, 8 + size + bounds[0], length);
    arrays.set(name, dtype === "F16" ? Float32Array.from(values, half) : values);
  }
  return { header: JSON.parse(metadata?.replaysvc ?? "{}"), arrays: unpackStrings(arrays) };
}

/** The lowest and highest finite value; [Infinity, -Infinity] if there is none. */
export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (let i = 0; i < values.length; i++) {
    const value = values[i];
    if (!Number.isFinite(value)) continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}
