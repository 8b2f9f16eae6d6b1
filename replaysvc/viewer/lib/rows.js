// Fetches the values and the pictures of rows, which are named by their step ids.

import { elements } from "./fields.js";
import { viewerPath } from "./server.js";

/** What a cell holds: a value, no row (or no longer), or a mutable field that was never set. */
export const VALUE = 0;
export const NO_ROW = 1;
export const UNSET = 2;
export const NO_STEP = -1n;

/** Step ids as the server takes them: each run's first, and its length. */
export function stretches(steps) {
  const runs = [];
  for (const step of steps) {
    const run = runs.at(-1);
    const next = run && (run[0] === NO_STEP ? NO_STEP : run[0] + BigInt(run[1]));
    if (step === next) run[1]++;
    else runs.push([step, 1]);
  }
  return runs.map((run) => run.join(":")).join();
}

/** For each row, a Map from each field's name to its `state` and its `values`. */
export async function loadValues(server, dataset, fields, rows) {
  const query = { field: fields.map(({ name }) => name), rows };
  const { arrays } = await server.frame(viewerPath(dataset, "values"), query);
  const cellsOf = (field) => {
    const [values, sizes] = ["values", "sizes"].map((key) => arrays.get(`${key}/${field.name}`));
    let stop = 0;
    return Array.from(arrays.get(`states/${field.name}`), (state, at) => ({
      state,
      values: values.slice(stop, (stop += (sizes?.[at] ?? 1) * elements(field))),
    }));
  };
  const cells = fields.map(cellsOf);
  const row = (_, at) => new Map(fields.map(({ name }, place) => [name, cells[place][at]]));
  return Array.from(arrays.get(`states/${fields[0].name}`), row);
}

function imageOf(pixels, [, height, width, channels], number) {
  const [image, step] = [new ImageData(width, height), channels === 3 ? 1 : 0];
  const { data } = image;
  for (let out = 0, at = number * height * width * channels; out < data.length; at += channels) {
    data[out++] = pixels[at];
    data[out++] = pixels[at + step];
    data[out++] = pixels[at + 2 * step];
    data[out++] = 255;
  }
  return image;
}

/**
 * For each row: its `state`, its `panels` as bitmaps, the `range` from black to white and the share
 * of it that lies `outside`, by what `scale` it was shrunk, and whether it came as `lossy` JPEG.
 */
export async function loadPictures(server, dataset, query) {
  const { header, arrays } = await server.frame(viewerPath(dataset, "pictures"), query);
  const [files, { shape, range, scale }] = [arrays.get("files"), header];
  const bitmap = (number) =>
    createImageBitmap(
      files ? new Blob([files[number]]) : imageOf(arrays.get("pixels"), shape, number),
    );
  const row = async (state, at) => {
    const panels = Array.from({ length: shape[0] }, (_, panel) => bitmap(at * shape[0] + panel));
    const outside = arrays.get("outside")[at];
    return {
      state,
      panels: await Promise.all(panels),
      range,
      outside,
      scale,
      lossy: Boolean(files),
    };
  };
  return Promise.all(Array.from(arrays.get("states"), row));
}

/** The canvas takes the bitmap's size, and the page's styles stretch it. */
export function paint(canvas, bitmap) {
  Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
  canvas.getContext("2d").drawImage(bitmap, 0, 0);
  return canvas;
}

/** A width on the page, in the screen's own pixels. */
export const devicePixels = (width) => Math.max(1, Math.ceil(width * devicePixelRatio));
