// Draws the rows of a field that is no picture, as the server has reduced them to columns.

import { h, svg } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { viewerPath } from "../lib/server.js";
import { extent } from "../lib/tensors.js";
import { drawing, SIDE, ticks, trace, verticalScale } from "./plot.js";

// Both read on a light and on a dark background.
const [ABOVE, BELOW, NOT_FINITE] = [
  [59, 125, 245],
  [235, 120, 30],
  [255, 0, 255],
];
const [FLAW, SPIKE, UNSET] = [1, 2, 4];
// A column is at least this wide, so that no screen can lose one.
const COLUMN_PIXELS = 2;

/** Each column reaches from its lowest value to its highest. */
function lines({ lines }, arrays, x) {
  const [low, high] = [arrays.get("low"), arrays.get("high")];
  const scale = verticalScale(extent(low)[0], extent(high)[1], 3);
  const line = (_, number) => {
    const points = (_, column) => {
      const at = column * lines.length + number;
      return [...new Set([low[at], high[at]])].map((value) => [x(column), scale.at(value)]);
    };
    const d = trace(Array.from(arrays.get("marks"), points).flat());
    return svg("path", { class: `line series-${number}`, d });
  };
  return { marks: drawing(lines.map(line)), down: scale.labels };
}

function bands({ elements }, arrays) {
  const [levels, width] = [arrays.get("levels"), arrays.get("marks").length];
  const height = levels.length / width;
  const image = new ImageData(width, height);
  levels.forEach((level, cell) => {
    const at = 4 * ((height - 1 - (cell % height)) * width + Math.floor(cell / height));
    image.data.set(level === -128 ? NOT_FINITE : level < 0 ? BELOW : ABOVE, at);
    image.data[at + 3] = 2 * Math.abs(level) + 1;
  });
  const canvas = h("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const label = (element) => [1 - (element + 0.5) / elements, count(element)];
  return { marks: canvas, down: ticks(0, elements - 1, 3, 1).map(label) };
}

/** A path through the columns that have this mark, or nothing if none has. */
function marked(marks, bit, kind, stroke) {
  const d = Array.from(marks, (own, column) => (own & bit ? stroke(column) : "")).join("");
  return d !== "" && svg("path", { class: kind, d });
}

/**
 * The `marks` and the labels `down` the side for a plot that is `width` wide on the page, and the
 * elements that have `lines`, if it is no heat map. `query` names the field and the rows.
 */
export async function loadSeries(server, dataset, query, width) {
  const columns = Math.max(16, Math.min(1024, Math.floor(width / COLUMN_PIXELS)));
  const { header, arrays } = await server.frame(viewerPath(dataset, "series"), {
    ...query,
    columns,
  });
  const flags = arrays.get("marks");
  const [x, across] = [(column) => (column + 0.5) / flags.length, SIDE / flags.length];
  const { marks, down } = header.lines ? lines(header, arrays, x) : bands(header, arrays);
  const over = drawing(
    marked(flags, UNSET, "unset", (at) => `M${at * across} 0h${across}v${SIDE}h${-across}z`),
    marked(
      flags,
      FLAW,
      "line flaw",
      (at) => `M${SIDE * x(at)} -70v${header.lines ? SIDE + 70 : 70}`,
    ),
    marked(flags, SPIKE, "line spike", (at) => `M${SIDE * x(at)} -70v70`),
  );
  const unset = flags.some((own) => own & UNSET) && h("span.legend", null, "grey: no value");
  return { marks: [marks, over, unset], down, lines: header.lines };
}
