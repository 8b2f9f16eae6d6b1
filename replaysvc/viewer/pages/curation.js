// Tagging and deleting an episode, and going to the next one in the table that led here.

import { link } from "../lib/address.js";
import { confirmErasure, fill, h } from "../lib/dom.js";
import { listOptions, serverFilters } from "../lib/filters.js";
import { onKeys } from "../lib/keys.js";
import { episodePath, viewerPath } from "../lib/server.js";
import { tagLink } from "./badges.js";

const READ_ONLY = { disabled: true, title: "The token or the dataset is read-only" };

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

function tagEditor(view, edit) {
  const list = h("span.badges");
  let shown = null;
  const badge = (tag) => {
    const onclick = () => view.attempt(() => edit({ remove: [tag] }));
    const remove = h("button.bare.remove", { onclick, "aria-label": `Remove ${tag}` }, "×");
    return h("span.check", null, tagLink(view.name, tag), view.mayWrite && remove);
  };
  view.watch(({ episode: { tags } }) => {
    if (shown !== (shown = JSON.stringify(tags))) fill(list, tags.map(badge));
  });
  const input = h("input", {
    type: "search",
    required: true,
    placeholder: "tag or key=value",
    "aria-label": "Add a tag",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    view.attempt(async () => {
      await edit({ add: [input.value.trim()] });
      input.value = "";
    });
  };
  return h("div.row.tight", null, list, view.mayWrite && h("form", { onsubmit }, input));
}

export function curation(view, id) {
  const path = (what) => viewerPath(view.name, "episodes", id, what);
  const edit = (body) => view.server.json(path("tags"), { method: "POST", body });
  const note = h("span.note", { role: "status" });
  const leave = async (backward) => {
    const query = { ...serverFilters(view.options), backward };
    const { id: next } = await view.server.json(path("next"), { query });
    if (next !== null)
      location.hash = link([view.name, "episodes", next], listOptions(view.options));
    else note.textContent = `This is the ${backward ? "first" : "last"} episode of the list.`;
  };
  const mark = async (success) => {
    await edit({ add: [`success=${success}`] });
    await leave(false);
  };
  // A key that is held down, or pressed twice, must not mark an episode that nobody has seen.
  let busy = false;
  const once = (task) => async (event) => {
    if (busy || event.repeat) return;
    [busy, note.textContent] = [true, "Waiting for the server…"];
    await view.attempt(task);
    if (note.textContent.endsWith("…")) note.textContent = "";
    busy = false;
  };
  const moves = { k: once(() => leave(true)), j: once(() => leave(false)) };
  const marks = view.mayWrite ? { s: once(() => mark(true)), f: once(() => mark(false)) } : {};
  const actions = { ...moves, ...marks };
  onKeys(view.signal, actions);
  const button = ([key, title]) =>
    h(
      "button",
      actions[key] ? { onclick: actions[key], title: key.toUpperCase() } : READ_ONLY,
      title,
    );
  const buttons = Object.entries({ s: "Success", f: "Failure", k: "Previous", j: "Next" }).map(
    button,
  );
  return h("div.spread", null, tagEditor(view, edit), h("div.row.tight", null, note, buttons));
}
