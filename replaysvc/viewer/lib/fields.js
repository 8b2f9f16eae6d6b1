// What a field's schema entry says about how to show it.

const FLAGS = ["is_first", "is_last", "is_terminal", "discount"];
const MAX_PANELS = 16;
const MAX_PLANES = 3 * MAX_PANELS;

export const elements = (field) => field.shape.reduce((a, b) => a * b, 1);

export const rowBytes = (field) => (elements(field) * (/\d+/.exec(field.dtype)?.[0] ?? 8)) / 8;

/** Whether it says the same on nearly every row, so that a chart of it is rarely wanted. */
export const isFlag = (name) => FLAGS.includes(name);

/**
 * Where a field's pixels are, or null if it is no picture. Height and width are the neighbouring
 * axes that make the largest square. Channels come after them or else just before, and any other
 * axis is a stack. A panel is the offsets of its red, green and blue planes.
 */
export function pictureLayout(field, apart = false) {
  const { shape } = field;
  const side = (axis) => Math.min(shape[axis], shape[axis + 1]);
  let y = 0;
  for (let axis = 1; axis + 1 < shape.length; axis++) if (side(axis) > side(y)) y = axis;
  const smallest = field.dtype === "uint8" || shape.length > 2 ? 5 : 16;
  if (shape.length < 2 || side(y) < smallest || field.role === "action") return null;

  const strides = shape.map((_, axis) => elements({ shape: shape.slice(axis + 1) }));
  const others = shape.map((_, axis) => axis).filter((axis) => axis !== y && axis !== y + 1);
  const channelAxis = others.findLast((axis) => shape[axis] === 3) ?? others.at(-1);
  const channels = shape[channelAxis] ?? 1;
  let planes = [0];
  for (const axis of [...others.filter((axis) => axis !== channelAxis), channelAxis ?? []].flat()) {
    const length = Math.min(shape[axis], MAX_PLANES);
    const along = (base) => Array.from({ length }, (_, index) => base + index * strides[axis]);
    planes = planes.flatMap(along).slice(0, MAX_PLANES);
  }
  const coloured = channels % 3 === 0 && !apart;
  const panels = coloured
    ? planes.flatMap((_, index) => (index % 3 ? [] : [planes.slice(index, index + 3)]))
    : planes.slice(0, MAX_PANELS).map((plane) => [plane, plane, plane]);
  const [height, width] = [shape[y], shape[y + 1]];
  const total = elements(field) / (height * width * (coloured ? 3 : 1));
  return { height, width, down: strides[y], across: strides[y + 1], panels, total, coloured };
}

/** The fields as `[name, field]`: those that are pictures, and the rest in the order to chart. */
export function splitFields(fields) {
  const rank = ([name, field]) =>
    name === "reward"
      ? 0
      : isFlag(name)
        ? 5
        : ({ action: 1, observation: 2, log: 4 }[field.role] ?? 3);
  const all = Object.entries(fields).sort((a, b) => rank(a) - rank(b));
  return {
    pictures: all.filter(([, field]) => pictureLayout(field)),
    series: all.filter(([, field]) => !pictureLayout(field)),
  };
}

/** The index of a one-hot row's 1; -1 for a row of zeros; null for any other row. */
export function hotIndex(row) {
  const index = row.indexOf(1);
  return row.every((value, at) => value === 0 || at === index) ? index : null;
}
