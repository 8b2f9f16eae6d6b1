// Numbers and times as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const count = (value) => WHOLE.format(value);

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

/** Also takes the strings that stand for NaN and the infinities in the server's JSON. */
export function number(given, digits = 4) {
  const value = Number(given);
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "∞");
  if (size >= 1e12 || (size && size < 1e-4)) return value.toExponential(digits - 2);
  return size >= 1000 ? count(value) : String(Number(value.toPrecision(digits)));
}

/** Short enough for an axis: 2.5M. */
export function brief(value) {
  const size = Math.abs(value);
  return size >= 1e5 && size < 1e15 ? COMPACT.format(value) : number(value);
}

export function bytes(size) {
  const units = ["B", "kB", "MB", "GB", "TB"];
  for (; size >= 999.5 && units.length > 1; size /= 1000) units.shift();
  return `${Number(size.toPrecision(3))} ${units[0]}`;
}

export const moment = (seconds) => MOMENT.format(seconds * 1000);

export const period = (from, to) => MOMENT.formatRange(from * 1000, to * 1000);

export function duration(seconds) {
  if (seconds < 90) return `${count(seconds)} s`;
  return seconds < 5400 ? `${count(seconds / 60)} min` : `${number(seconds / 3600, 2)} h`;
}

export const fieldType = (field) => `${field.dtype} [${field.shape.join(", ")}]`;

/** Tags as the filter takes them: `tag`, or `key=value`. */
export function tagTexts(tags) {
  return Array.isArray(tags) ? tags : Object.entries(tags).map((pair) => pair.join("="));
}
