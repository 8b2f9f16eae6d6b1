// Writes an animated GIF that loops.

import { reduceColours } from "./palette.js";

const [CLEAR, END, MAX_CODES] = [256, 257, 4096];
// Browsers slow any shorter delay down to a tenth of a second.
const MIN_DELAY = 2;

const word = (value) => [value & 255, value >> 8];
const ascii = (text) => [...text].map((letter) => letter.charCodeAt(0));

/** The format's LZW, as bytes. `table` is scratch space for a code after each prefix and index. */
function compress(indices, table) {
  const [bytes, used] = [[], []];
  let [held, bits, width] = [0, 0, 9];
  const emit = (code) => {
    held |= code << bits;
    for (bits += width; bits >= 8; bits -= 8, held >>= 8) bytes.push(held & 255);
  };
  // The decoder adds a code for each that it reads, and widens its codes when they run out.
  const emitAndGrow = (code) => {
    emit(code);
    if (END + 1 + used.length === 1 << width && width < 12) width++;
  };
  const forget = () => used.splice(0).forEach((key) => (table[key] = 0));
  emit(CLEAR);
  let prefix = indices[0];
  for (let at = 1; at < indices.length; at++) {
    const key = (prefix << 8) | indices[at];
    if (table[key]) {
      prefix = table[key];
      continue;
    }
    emitAndGrow(prefix);
    prefix = indices[at];
    if (END + 1 + used.length < MAX_CODES) {
      table[key] = END + used.push(key);
    } else {
      emit(CLEAR);
      forget();
      width = 9;
    }
  }
  emitAndGrow(prefix);
  emit(END);
  forget();
  return Uint8Array.from(bits ? [...bytes, held] : bytes);
}

export class Gif {
  #table = new Uint16Array(MAX_CODES << 8);
  #parts;

  /** Each pixel of a frame of `width` by `height` becomes `zoom` by `zoom`. */
  constructor(width, height, zoom, framesPerSecond) {
    Object.assign(this, { width, zoom, size: [width * zoom, height * zoom] });
    this.delay = Math.max(MIN_DELAY, Math.round(100 / framesPerSecond));
    const screen = [...ascii("GIF89a"), ...this.size.flatMap(word), 0x70, 0, 0];
    const loop = [0x21, 0xff, 11, ...ascii("NETSCAPE2.0"), 3, 1, 0, 0, 0];
    this.#parts = [Uint8Array.of(...screen, ...loop)];
  }

  add(image) {
    const { palette, indices } = reduceColours(image);
    const data = compress(this.#enlarge(indices), this.#table);
    const timing = [0x21, 0xf9, 4, 0, ...word(this.delay), 0, 0];
    const frame = [0x2c, 0, 0, 0, 0, ...this.size.flatMap(word), 0x87];
    const blocks = new Uint8Array(data.length + Math.ceil(data.length / 255) + 1);
    for (let from = 0, to = 0; from < data.length; from += 255, to += 256) {
      blocks[to] = Math.min(255, data.length - from);
      blocks.set(data.subarray(from, from + 255), to + 1);
    }
    this.#parts.push(Uint8Array.of(...timing, ...frame, ...palette, 8), blocks);
  }

  finish() {
    return new Blob([...this.#parts, Uint8Array.of(0x3b)], { type: "image/gif" });
  }

  #enlarge(indices) {
    const {
      width,
      zoom,
      size: [across, down],
    } = this;
    const large = new Uint8Array(across * down);
    for (let y = 0, out = 0; y < down; y++) {
      const line = Math.floor(y / zoom) * width;
      for (let x = 0; x < across; x++) large[out++] = indices[line + Math.floor(x / zoom)];
    }
    return large;
  }
}
