// Keys that work wherever the focus is, unless it is on a control that was chosen to take them.

import { h } from "./dom.js";

const TYPED_INTO = "dialog, textarea, input:not([type=range], [type=checkbox])";
const TAKES_SPACE = "button, summary, [type=checkbox]";
let byPointer = false;

addEventListener("pointerdown", () => (byPointer = true), true);
addEventListener("keydown", ({ key }) => key === "Tab" && (byPointer = false), true);
addEventListener("change", ({ target }) => target.matches("select") && byPointer && target.blur());

/** `actions` has a function of the event for each key, with letters in lower case. */
export function onKeys(signal, actions) {
  const pressed = (event) => {
    const { target, key } = event;
    const name = key.length === 1 ? key.toLowerCase() : key;
    if (!Object.hasOwn(actions, name) || event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.closest(TYPED_INTO)) return;
    if (target.closest("select") || (key === " " && target.closest(TAKES_SPACE))) {
      // Someone who has clicked a control wants the player back. Someone who tabbed to it does not.
      if (!byPointer) return;
      target.blur();
    }
    event.preventDefault();
    actions[name](event);
  };
  addEventListener("keydown", pressed, { signal });
}

/** From `[keys, what they do]` pairs. */
export function keyHelp(pairs) {
  const entry = ([key, does]) => h("span", null, h("kbd", null, key), " ", does);
  return h("p.note.row.keys", null, pairs.map(entry));
}
