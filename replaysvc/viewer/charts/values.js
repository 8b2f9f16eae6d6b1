// The exact values of one field in one row.

import { h } from "../lib/dom.js";
import { elementName, elements, isRagged, isText, lacking, shaped } from "../lib/fields.js";
import { count, exact } from "../lib/format.js";
import { NO_ROW, UNSET } from "../lib/rows.js";
import { extent } from "../lib/tensors.js";

const FEW = 4;

/** The index of a one-hot row's 1; -1 for a row of zeros; null for any other row. */
function hotIndex(values) {
  const index = values.findIndex((value) => value == 1);
  return values.every((value, at) => value == 0 || at === index) ? index : null;
}

function summary(field, values) {
  const hot = field.role === "action" ? hotIndex(values) : null;
  if (hot !== null)
    return hot < 0 ? "all zero" : `class ${hot}${field.names ? `, ${field.names[hot]}` : ""}`;
  const floats = field.dtype.includes("float");
  const sorted = floats ? null : values.toSorted();
  const [low, high] = floats ? extent(values) : [sorted[0], sorted.at(-1)];
  if (!(low <= high)) return "none finite";
  const flawed = floats && !values.every(Number.isFinite) ? ", not all finite" : "";
  return `${exact(low, field.dtype)} to ${exact(high, field.dtype)}${flawed}`;
}

/** The values of the elements that have `lines`, or all if they are few, or else their range. */
export function describe(field, { state, values }, lines = []) {
  if (state === UNSET || state === NO_ROW)
    return h("span.note", null, state === UNSET ? lacking(field) : "erased");
  if (isText(field))
    return values[0] ? h("span.text", null, values[0]) : h("span.note", null, "empty");
  if (isRagged(field)) {
    const own = shaped(field, values);
    const length = h("span.key.series-0", null, `length ${count(own.shape[0])}`);
    return [length, values.length > 0 && describe(own, { state, values })];
  }
  if (!lines.length && elements(field) > FEW) return h("span", null, summary(field, values));
  const named = field.names || elements(field) > (lines.length || FEW);
  const entry = (element, line) =>
    h(
      elements(field) > 1 && lines.length ? `span.key.series-${line}` : "span",
      null,
      named && h("span.note", null, `${elementName(field, element)} `),
      exact(values[element], field.dtype),
    );
  return (lines.length ? lines : [...values.keys()]).map(entry);
}

/** The elements whose index is `text`, or else those whose name has it. */
export function findElements(field, text) {
  const all = Array.from({ length: elements(field) }, (_, element) => element);
  const plain = (words) => words.toLowerCase().replace(/[^\p{L}\p{N},]/gu, "");
  const [wanted, name] = [plain(text), (element) => elementName(field, element)];
  const placed = all.filter((element) => plain(name(element).split("]")[0]) === wanted);
  const named = all.filter(
    (element) => field.names && plain(field.names[element]).includes(wanted),
  );
  return wanted ? [...new Set([...placed, ...named])] : all;
}
