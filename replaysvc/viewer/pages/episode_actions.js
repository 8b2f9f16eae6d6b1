// Downloading and deleting an episode.

import { link } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { Gif } from "../player/gif.js";

const GIF_SIDE = 256;

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A button that runs `task(say)` once at a time, and shows what that says meanwhile. */
function taskButton(view, title, task) {
  const onclick = async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = true;
    await view.attempt(task, () => task((text) => (button.textContent = text)));
    Object.assign(button, { ariaDisabled: false, textContent: title });
  };
  const button = h("button", { onclick }, title);
  return button;
}

export function npzButton(view, episode) {
  return taskButton(view, "Download .npz", async (say) => {
    say("Downloading…");
    // A plain link could not carry the token.
    const file = await view.server.blob(`${episode.path}/rows`, { query: { format: "npz" } });
    save(file, `${episode.id}.npz`);
  });
}

/** Animates every panel of `screens` side by side. `choice()` gives the `span` and the `speed`. */
export function gifButton(view, episode, screens, choice) {
  return taskButton(view, "Download GIF", async (say) => {
    const {
      span: [start, stop],
      speed,
    } = choice();
    let width = 0;
    const places = screens.flatMap(({ track, painter }) =>
      painter.layout.panels.map((_, panel) => {
        const left = width;
        width += painter.layout.width;
        return { track, painter, panel, left };
      }),
    );
    const height = Math.max(...screens.map(({ painter }) => painter.layout.height));
    const sheet = h("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
    const zoom = Math.max(1, Math.floor(Math.min(GIF_SIDE / height, (4 * GIF_SIDE) / width)));
    const gif = new Gif(width, height, zoom, speed);
    let rested = performance.now();
    for (let step = start; step < stop; step++) {
      await Promise.all(screens.map(({ track }) => track.load(step, step + 1)));
      // The budget has trimmed it meanwhile.
      if (!screens.every(({ track }) => track.row(step))) continue;
      for (const { track, painter, panel, left } of places) {
        sheet.putImageData(painter.pixels(track.row(step), panel), left, 0);
      }
      gif.add(sheet.getImageData(0, 0, width, height));
      if (performance.now() - rested > 50) {
        say(`Frame ${count(step - start)} of ${count(stop - start)}`);
        await new Promise((resolve) => setTimeout(resolve));
        view.signal.throwIfAborted();
        rested = performance.now();
      }
    }
    save(gif.finish(), `${episode.id}.gif`);
  });
}

export function deleteButton(view, name, episode, mayWrite) {
  if (!mayWrite)
    return h(
      "button",
      { disabled: true, title: "The token or the dataset is read-only" },
      "Delete",
    );
  const erase = () => {
    dialog.close();
    view.attempt(erase, async () => {
      await view.server.json(episode.path, { method: "DELETE" });
      location.replace(link([name, "episodes"]));
    });
  };
  const dialog = h(
    "dialog.card",
    { "aria-label": "Delete this episode?" },
    h("h2", null, "Delete this episode?"),
    h("p", null, h("span.code", null, episode.id), " will be erased for good."),
    h(
      "div.row.tight",
      null,
      h("button", { onclick: () => dialog.close() }, "Keep it"),
      h("button.danger", { onclick: erase }, "Erase it"),
    ),
  );
  return [h("button.danger", { onclick: () => dialog.showModal() }, "Delete"), dialog];
}
