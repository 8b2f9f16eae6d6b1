// Numbers and times as people read them.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 6 });
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const count = (value) => WHOLE.format(value);

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const list = (words) => new Intl.ListFormat("en-GB").format(words);

const notFinite = (value) => String(value).replace("Infinity", "∞");

/** Rounded, for rates and means. It also takes the server's strings for NaN and the infinities. */
export function number(given, digits = 4) {
  const value = Number(given);
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return notFinite(value);
  if (size >= 1e12 || (size && size < 1e-4)) return value.toExponential(digits - 2);
  return size >= 10 ** digits ? count(value) : String(Number(value.toPrecision(digits)));
}

/** Rounds a number to a float that has this least exponent and so many bits of fraction. */
const nearestOf = (least, bits) => (value) => {
  const unit = 2 ** (Math.max(least, Math.floor(Math.log2(Math.abs(value)))) - bits);
  return Math.round(value / unit) * unit;
};
const NEAREST = { float16: nearestOf(-14, 10), bfloat16: nearestOf(-126, 7), float32: Math.fround };

/** A stored value, in the fewest digits that give it back in its dtype. */
export function exact(given, dtype = "float64") {
  if (dtype === "bool") return String(Boolean(given));
  if (!dtype.includes("float")) return String(given);
  const value = Number(given);
  if (!Number.isFinite(value)) return notFinite(value);
  const nearest = NEAREST[dtype];
  for (let digits = 1; nearest && digits <= 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (nearest(short) === value) return String(short);
  }
  return String(value);
}

/** Short enough for an axis: 2.5M. */
export function brief(value) {
  const size = Math.abs(value);
  return size >= 1e5 && size < 1e15 ? COMPACT.format(value) : number(value, 6);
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

export const shapeOf = (field) => `[${field.shape.map((size) => size ?? "any").join(", ")}]`;

export const fieldType = (field) =>
  [
    `${field.dtype} ${shapeOf(field)}`,
    field.per === "episode" && "per episode",
    field.derived && "derived",
  ]
    .filter(Boolean)
    .join(" · ");

export const timeOfDay = (milliseconds) => new Date(milliseconds).toLocaleTimeString();

/** How much of a download has come. */
export const progress = (done, total) =>
  total ? `${Math.floor((100 * done) / total)}% of ${bytes(total)}` : bytes(done);
