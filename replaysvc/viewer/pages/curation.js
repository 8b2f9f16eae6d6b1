// Tagging and deleting an episode, and going to the next one in the table that led here.

import { current, link } from "../lib/address.js";
import { confirmErasure, fill, h } from "../lib/dom.js";
import { editTags, keyOf } from "../lib/edits.js";
import { listOptions, serverFilters } from "../lib/filters.js";
import { onKeys } from "../lib/keys.js";
import { episodePath, viewerPath } from "../lib/server.js";
import { tagLink } from "./badges.js";

const READ_ONLY = { disabled: true, title: "The token or the dataset is read-only" };
// For so long an episode must have been drawn before it can be marked. Nobody judges one sooner.
const SEEN_MILLISECONDS = 600;
// The marks of this tab that can be undone, oldest first.
const marks = [];

export function deleteButton(view, id) {
  const erase = async () => {
    const text = [h("span.code", null, id), " will be erased for good."];
    if (!(await confirmErasure(view.root, "Delete this episode?", "Erase it", text))) return;
    await view.server.json(episodePath(view.name, id), { method: "DELETE" });
    location.replace(link([view.name, "episodes"], listOptions(view.options)));
  };
  return h(
    "button.danger",
    view.mayWrite ? { onclick: () => view.attempt(erase) } : READ_ONLY,
    "Delete",
  );
}

function tagEditor(view, id) {
  const list = h("span.badges");
  let shown = null;
  const badge = (tag) => {
    const onclick = () => editTags(view, id, { add: [], remove: [tag] }, `${id} without ${tag}`);
    const remove = h("button.bare.remove", { onclick, "aria-label": `Remove ${tag}` }, "×");
    return h("span.check", null, tagLink(view.name, tag), view.mayWrite && remove);
  };
  view.watch(({ episode: { tags } }) => {
    if (shown !== (shown = JSON.stringify(tags))) fill(list, tags.map(badge));
  });
  const input = tagInput("Add a tag");
  const onsubmit = (event) => {
    event.preventDefault();
    const tag = input.value.trim();
    input.value = "";
    editTags(view, id, { add: [tag], remove: [] }, `the tag ${tag} on ${id}`);
  };
  return h("div.row.tight", null, list, view.mayWrite && h("form", { onsubmit }, input));
}

export const tagInput = (label) =>
  h("input", {
    type: "search",
    required: true,
    pattern: ".*\\S.*",
    placeholder: "tag or key=value",
    "aria-label": label,
  });

/** The list, and how pictures are shown, go along to the next episode. */
function carried() {
  const { options } = current();
  const shown = Object.entries(options).filter(([key]) => /^(range|split)\./.test(key));
  return { ...listOptions(options), ...Object.fromEntries(shown) };
}

/** The controls of a review. `drawn` resolves once the episode shows, and is null if it is gone. */
export function review(view, id, drawn) {
  const note = h("span.note", { role: "status" });
  const lastMark = () => marks.findLast(({ identity }) => identity === view.dataset.identity);
  let [busy, seen] = [false, false];
  const tell = (text) => {
    note.textContent = text ?? (lastMark() ? `Marked ${lastMark().what}.` : "");
    const off = { s: !seen, f: !seen, u: !lastMark() };
    for (const [key, button] of buttons) button.ariaDisabled = busy || Boolean(off[key]);
  };
  view.watch(({ episode }) => {
    if (!episode) return;
    const { origin: step, rows, shown_score: score, started } = episode;
    view.kept.place = { step, rows, score, started };
  });

  // Each of these gives true if it has left the page, or else may give something to say.
  const open = (other, options) => {
    if (other === id || view.signal.aborted) return null;
    location.hash = link([view.name, "episodes", other], options);
    return true;
  };
  const leave = async (backward) => {
    const query = { ...serverFilters(view.options), ...view.kept.place, backward };
    const path = viewerPath(view.name, "episodes", id, "next");
    const { id: next } = await view.server.json(path, { query });
    if (next === null) return `This is the ${backward ? "first" : "last"} episode of the list.`;
    return open(next, carried());
  };
  const mark = async (success) => {
    if (!seen) return "Not marked, since this episode has only just been opened.";
    const [tag, what] = [`success=${success}`, `${id} as a ${success ? "success" : "failure"}`];
    const made = { identity: view.dataset.identity, id, what, options: carried() };
    const onSaved = (tags) => {
      const add = tags.filter((own) => keyOf(own) === "success");
      marks.push({ ...made, undo: { add, remove: [tag] } });
    };
    return (await editTags(view, id, { add: [tag], remove: [] }, what, onSaved))
      ? leave(false)
      : null;
  };
  const undo = async () => {
    const last = lastMark();
    if (!last) return "There is no mark to undo.";
    marks.splice(marks.indexOf(last), 1);
    const saved = await editTags(view, last.id, last.undo, `undoing the mark on ${last.id}`);
    return saved ? open(last.id, last.options) : null;
  };
  // From one press until the next episode has been seen, no other press marks anything.
  const once = (task) => async (event) => {
    if (busy || event.repeat) return;
    busy = true;
    tell("Waiting for the server…");
    let outcome = null;
    await view.attempt(async () => (outcome = await task()));
    if (outcome === true) return;
    busy = false;
    tell(outcome);
  };

  const marking = { s: ["Success", () => mark(true)], f: ["Failure", () => mark(false)] };
  const tasks = Object.entries({
    ...(drawn && marking),
    u: ["Undo", undo],
    k: ["Previous", () => leave(true)],
    j: ["Next", () => leave(false)],
  });
  const allowed = tasks.filter(([key]) => view.mayWrite || "jk".includes(key));
  const actions = Object.fromEntries(allowed.map(([key, [, task]]) => [key, once(task)]));
  onKeys(view.signal, actions);
  const buttons = tasks.map(([key, [title]]) => [
    key,
    h(
      "button",
      actions[key] ? { onclick: actions[key], title: key.toUpperCase() } : READ_ONLY,
      title,
    ),
  ]);
  const see = () => {
    seen = true;
    if (!busy) tell(note.textContent || null);
  };
  drawn?.then(() => setTimeout(see, SEEN_MILLISECONDS));
  tell();
  const controls = h(
    "div.row.tight",
    null,
    note,
    buttons.map(([, button]) => button),
  );
  return h("div.spread", null, drawn ? tagEditor(view, id) : h("span"), controls);
}
