// Draws consecutive rows of a field that is no picture: as lines, as classes or as a heat map.

import { h, svg } from "../lib/dom.js";
import { elements, hotIndex } from "../lib/fields.js";
import { count, number } from "../lib/format.js";
import { drawing, SIDE, ticks, trace, verticalScale } from "./plot.js";
import { extent } from "../lib/tensors.js";

const MAX_LINES = 4;
const MAX_SHOWN = 8;
const MAX_CLASSES = 64;
const MAX_LISTED = 32;
const MAX_BANDS = 256;
// Both read on a light and on a dark background.
const [POSITIVE, NEGATIVE, NOT_FINITE] = [
  [59, 125, 245],
  [235, 120, 30],
  [255, 0, 255],
];

const column = (rows, element) => rows.map((row) => row?.[element]);

const valueText = (value) => (Number.isSafeInteger(value) ? count(value) : number(value));

function lines(rows, width) {
  const columns = Array.from({ length: width }, (_, element) => column(rows, element));
  const scale = verticalScale(...extent(columns.flatMap(extent)), 3);
  const x = (index) => (index + 0.5) / rows.length;
  const line = (values, element) => {
    const d = trace(values.map((value, index) => [x(index), scale.at(value)]));
    return svg("path", { class: `line series-${element}`, d });
  };
  const flaws = rows.map((row, index) =>
    row && !row.every(Number.isFinite) ? `M${SIDE * x(index)} 0v${SIDE}` : "",
  );
  const entry = (value, element) =>
    h(width > 1 ? `span.key.series-${element}` : "span", null, valueText(value));
  return {
    marks: drawing(
      columns.map(line),
      flaws.some(Boolean) && svg("path", { class: "line flaw", d: flaws.join("") }),
    ),
    down: scale.labels,
    describe: (row) => Array.from(row, entry),
  };
}

const bandLabels = (bands) =>
  ticks(0, bands - 1, 3, 1).map((band) => [1 - (band + 0.5) / bands, count(band)]);

function classes(rows, size, classOf) {
  const cell = (row, index) =>
    row && classOf(row) >= 0 ? `M${index} ${size - 1 - classOf(row)}h1v1h-1z` : "";
  const transform = `scale(${SIDE / rows.length} ${SIDE / size})`;
  return {
    marks: drawing(svg("path", { class: "cells", transform, d: rows.map(cell).join("") })),
    down: bandLabels(size),
    describe: (row) => h("span", null, classOf(row) < 0 ? "none" : `class ${classOf(row)}`),
  };
}

/** Each element has its own scale, or the largest would hide the rest. */
function heat(rows, width) {
  const bands = Math.min(width, MAX_BANDS);
  const image = new ImageData(rows.length, bands);
  for (let band = 0; band < bands; band++) {
    const values = column(rows, Math.floor((band * width) / bands));
    const [low, high] = extent(values);
    const reach = Math.max(-low, high) || 1;
    values.forEach((value, index) => {
      if (value === undefined) return;
      const [finite, at] = [Number.isFinite(value), 4 * ((bands - 1 - band) * rows.length + index)];
      image.data.set(finite ? (value < 0 ? NEGATIVE : POSITIVE) : NOT_FINITE, at);
      image.data[at + 3] = finite ? (255 * Math.abs(value)) / reach : 255;
    });
  }
  const title = "Blue is positive and orange negative, on each element's own scale";
  const canvas = h("canvas", { width: rows.length, height: bands, title });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const describe = (row) => {
    const listed = Array.from(row.subarray(0, MAX_LISTED), (value) => number(value, 3));
    if (width <= MAX_SHOWN) return listed.map((text) => h("span", null, text));
    const [low, high] = extent(row);
    const flawed = row.every(Number.isFinite) ? "" : ", not all finite";
    const text = low > high ? "none finite" : `${number(low, 3)} to ${number(high, 3)}${flawed}`;
    return h("span", { title: listed.join("  ") + (width > MAX_LISTED ? " …" : "") }, text);
  };
  return { marks: canvas, down: bandLabels(width), describe };
}

/**
 * `rows` has undefined for a row that is missing. Returns the `marks` and the labels `down` the
 * side for a plot, and `describe(row)`, which gives a row's values as elements.
 */
export function drawSeries(field, rows) {
  const width = elements(field);
  const present = rows.filter(Boolean);
  if (
    width === 1 &&
    (field.classes || (field.role === "action" && !field.dtype.startsWith("float")))
  ) {
    const [low, high] = extent(column(present, 0));
    const size = Math.max([field.classes].flat()[0] ?? 0, high + 1);
    if (low >= 0 && size <= MAX_CLASSES) return classes(rows, size, (row) => row[0]);
  }
  if (width > 1 && width <= MAX_CLASSES && field.role === "action") {
    if (present.every((row) => hotIndex(row) !== null)) return classes(rows, width, hotIndex);
  }
  return width <= MAX_LINES ? lines(rows, width) : heat(rows, width);
}
