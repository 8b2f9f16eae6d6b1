// Reads the safetensors files in which the server sends arrays.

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

/** A Map from each name to its flat values. A field may be called `__proto__`, hence no object. */
export function readTensors(buffer) {
  const size = Number(new DataView(buffer).getBigUint64(0, true));
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 8, size)));
  delete header.__metadata__;
  const tensors = new Map();
  for (const [
    name,
    {
      dtype,
      data_offsets: [start, stop],
    },
  ] of Object.entries(header)) {
    const Type = TYPES[dtype];
    let values = new Type(buffer, 8 + size + start, (stop - start) / Type.BYTES_PER_ELEMENT);
    if (dtype === "F16") values = Float32Array.from(values, half);
    if (dtype === "I64" || dtype === "U64") values = Float64Array.from(values, Number);
    tensors.set(name, values);
  }
  return tensors;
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
