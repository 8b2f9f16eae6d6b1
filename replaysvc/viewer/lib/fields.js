// What a dataset's schema and its `about` say about how to show each field.

export const PRIORITY = "sample/priority";
const FLAGS = ["is_first", "is_last", "is_terminal", "discount"];

/** Whether its rows differ in length. */
export const isRagged = (field) => field.shape[0] === null;

export const isPerEpisode = (field) => field.per === "episode";

/** Whether a row that is held may get another value. */
export const mayChange = (field) => field.mutable || field.derived;

/** In one row; or, if it is ragged, in one entry of a row. */
export const elements = (field) => field.shape.reduce((a, b) => a * (b ?? 1), 1);

export const rowBytes = (field) => (elements(field) * (/\d+/.exec(field.dtype)?.[0] ?? 8)) / 8;

/** A ragged field as the fixed one that these values of one row would fit. */
export const shaped = (field, values) =>
  isRagged(field)
    ? { ...field, shape: field.shape.with(0, values.length / (elements(field) || 1)), names: false }
    : field;

export const isText = (field) => field.dtype === "str";

/** Whether it says the same on nearly every row, so that a chart of it is rarely wanted. */
export const isFlag = (field) => FLAGS.includes(field.name);

/** A name also stands for the fields under it. */
export const isUnder = (field, name) => field === name || field.startsWith(`${name}/`);

/** What a row that has no value for it is called. */
export const lacking = (field) => (field.mutable ? "unset" : "absent");

const own = (object, key) => (object && Object.hasOwn(object, key) ? object[key] : undefined);

function rank(field) {
  if (field.layout) return isPerEpisode(field) ? 0.5 : 0;
  if (isText(field) || isPerEpisode(field)) return 1;
  if (field.name === "reward" || field.name === PRIORITY) return 2;
  return isFlag(field) ? 7 : ({ action: 3, observation: 4, log: 6 }[field.role] ?? 5);
}

/**
 * The fields in the order to show them, with the priorities as one if any were set. Each gains its
 * `name`, its `layout` if it is a picture, and its elements' `names` if `about` has one for each.
 */
export function fieldsOf({ dataset, about }) {
  const priority = { dtype: "float32", shape: [], role: "extra", mutable: true };
  const entries = Object.entries(dataset.info.fields);
  if (dataset.prioritized) entries.push([PRIORITY, priority]);
  const described = entries.map(([name, field]) => {
    const given = own(about.names, name) ?? own(about, `${name}_names`);
    const names =
      !isRagged(field) &&
      Array.isArray(given) &&
      given.length === elements(field) &&
      given.map(String);
    return { ...field, name, names, layout: own(dataset.pictures, name) };
  });
  return described.sort((a, b) => rank(a) - rank(b));
}

/** An element's index on each axis, and its name if it has one. */
export function elementName(field, element) {
  const place = field.shape.map(
    (size, axis) =>
      Math.floor(element / elements({ shape: field.shape.slice(axis + 1) })) % (size ?? Infinity),
  );
  return `[${place.join(", ")}]${field.names ? ` ${field.names[element]}` : ""}`;
}
