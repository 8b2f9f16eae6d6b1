// Turns the rows of a picture field into pixels.

import { h } from "../lib/dom.js";
import { pictureLayout } from "../lib/fields.js";
import { extent } from "../lib/tensors.js";

// The ranges that pictures are usually normalised to, narrowest first.
const USUAL = [
  [0, 1],
  [-0.5, 0.5],
  [-1, 1],
];
const NOT_FINITE = [255, 0, 255, 255];

export class Painter {
  #seen = [Infinity, -Infinity];
  #fixed;

  /** `apart` shows each channel as a grey picture of its own. */
  constructor(field, apart = false) {
    this.layout = pictureLayout(field, apart);
    this.#fixed = field.dtype === "uint8";
    this.range = [0, 255];
    if (typeof field.classes === "number")
      [this.#fixed, this.range] = [true, [0, field.classes - 1 || 1]];
  }

  /** Widens the range from black to white to hold `values`. It never narrows, or play would flicker. */
  fit(values) {
    if (this.#fixed) return;
    const [least, most] = extent(values);
    const [low, high] = (this.#seen = [
      Math.min(least, this.#seen[0]),
      Math.max(most, this.#seen[1]),
    ]);
    // Depths in metres also lie within 0 to 255, and would be almost black.
    const candidates = high > 64 ? [[0, 255]] : USUAL;
    this.range = candidates.find(([a, b]) => a <= low && high <= b) ?? [
      Math.min(low, high - 1),
      high,
    ];
  }

  canvas(label) {
    const { width, height } = this.layout;
    return h("canvas.picture", { width, height, role: "img", "aria-label": label });
  }

  pixels(row, panel) {
    const { width, height, down, across, panels } = this.layout;
    const [red, green, blue] = panels.at(panel);
    const [low, high] = this.range;
    const gain = 255 / (high - low);
    const image = new ImageData(width, height);
    const { data } = image;
    for (let y = 0, out = 0; y < height; y++) {
      for (let x = 0, at = y * down; x < width; x++, at += across, out += 4) {
        const r = row[at + red],
          g = row[at + green],
          b = row[at + blue];
        data[out] = (r - low) * gain;
        data[out + 1] = (g - low) * gain;
        data[out + 2] = (b - low) * gain;
        data[out + 3] = 255;
        if (!Number.isFinite(r + g + b)) data.set(NOT_FINITE, out);
      }
    }
    return image;
  }

  /** The default is a stack's last panel, which by custom is its newest frame. */
  paint(canvas, row, panel = -1) {
    canvas.getContext("2d").putImageData(this.pixels(row, panel), 0, 0);
    return canvas;
  }
}
