// Changes to tags. One that fails is listed, on every page, until it is saved or given up.

import { fill, h } from "./dom.js";
import { Server, viewerPath } from "./server.js";

const PATIENCE = 15_000;
const banner = document.getElementById("unsaved");
// By the episode and the tag's key, so that an old change is never saved over a later one.
const unsaved = new Map();
let sending = 0;

addEventListener("beforeunload", (event) => (unsaved.size || sending) && event.preventDefault());

export const keyOf = (tag) => tag.split("=")[0];

function draw() {
  const line = ([key, { text, send }]) => {
    const discard = () => unsaved.delete(key) && draw();
    return h(
      "div.row.tight",
      null,
      h("span", null, text),
      h("button.small", { onclick: send }, "Save again"),
      h("button.small", { onclick: discard }, "Discard"),
    );
  };
  fill(banner, [...unsaved].map(line)).hidden = !unsaved.size;
}

/**
 * Sends `body`, with tags to `add` and to `remove`, also if the page is left meanwhile. `what` says
 * it in words. Gives whether it was saved. Whenever it is, `onSaved` gets the tags from before.
 */
export function editTags(view, id, body, what, onSaved = () => {}) {
  const { identity } = view.dataset;
  const key = JSON.stringify([identity, id, keyOf([...body.add, ...body.remove][0])]);
  const path = viewerPath(view.name, "episodes", id, "tags");
  const send = async () => {
    const server = new Server({ identity, unqueued: true, signal: AbortSignal.timeout(PATIENCE) });
    unsaved.delete(key);
    draw();
    sending++;
    try {
      onSaved((await server.json(path, { method: "POST", body })).before);
      return true;
    } catch (error) {
      const why = error.status && !error.silent ? error.message : "No answer came.";
      unsaved.set(key, { text: `Not saved: ${what}. ${why}`, send });
      draw();
      return false;
    } finally {
      sending--;
      view.watcher.askNow();
    }
  };
  return send();
}
