// The controls that filter the table of episodes.

import { h, labelled, select } from "../lib/dom.js";
import { PROBLEMS } from "../lib/filters.js";

const STATES = { "": "any", true: "running", false: "ended" };
const SPLITS = { "": "any", train: "training", valid: "validation" };
// By their names in the address: a title, and an example.
const MORE = {
  episodes: ["Ids", "id, id"],
  where: ["Has a step where", "boolean field"],
  balance: ["Has a value for", "tag key"],
  valid_fraction: ["Validation share", "0.1"],
  since: ["Started from", "Unix time"],
  until: ["Started until", "Unix time"],
};

/** `changed` gets the option that has changed, and its control. */
export function filterForm(state, changed) {
  const input = (name, attributes) =>
    h("input", { name, value: [state[name]].flat().join(", "), ...attributes });
  const text = (name, title, placeholder) =>
    labelled(title, input(name, { type: "search", placeholder }));
  const menu = (name, title, choices) =>
    labelled(title, select({ name }, Object.entries(choices), state[name]));
  const bounds = (key, title, step) => {
    const end = (side, word) =>
      input(`${side}_${key}`, {
        type: "number",
        step,
        placeholder: word,
        "aria-label": `${title} ${word}`,
      });
    const ends = h("div.row.tight", null, end("min", "from"), end("max", "to"));
    return h("div.control", null, h("span", null, title), ends);
  };
  const more = Object.entries(MORE).map(([name, words]) => text(name, ...words));
  return h(
    "form.stack.tight",
    {
      role: "search",
      onsubmit: (event) => event.preventDefault(),
      oninput: ({ target }) => changed({ [target.name]: target.value }, target),
    },
    h(
      "div.row.controls",
      null,
      text("text", "Id contains"),
      text("tag", "Tags", "tag, key=a|b"),
      bounds("steps", "Steps", 1),
      bounds("score", "Score", "any"),
      menu("running", "State", STATES),
      menu("problem", "Problem", { "": "not filtered", ...PROBLEMS }),
    ),
    h(
      "details",
      { open: ["split", ...Object.keys(MORE)].some((name) => state[name]) },
      h("summary.note", null, "More filters"),
      h("div.row.controls", null, more.toSpliced(3, 0, menu("split", "Split", SPLITS))),
    ),
  );
}
