// Saving an episode as an .npz file, or its pictures as a GIF.

import { h, say } from "../lib/dom.js";
import { count, progress } from "../lib/format.js";
import { VALUE } from "../lib/rows.js";
import { viewerPath } from "../lib/server.js";
import { Gif } from "../player/gif.js";

const [GIF_SIDE, GIF_WIDTH, GIF_FRAMES, GIF_SPEED] = [256, 1280, 2000, 50];
const [ROWS_AT_ONCE, LOSSLESS_BYTES] = [8, 128 << 10];

function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** A button for `task(server, tell)`. It shows what that tells meanwhile, and then cancels it. */
function taskButton(view, title, task) {
  let running = null;
  const onclick = async () => {
    if (running) return running.abort();
    running = new AbortController();
    const tell = (text) => (button.textContent = `${text} · Cancel`);
    tell("Preparing…");
    await view.attempt(() =>
      task(view.server.with({ signal: running.signal, urgent: false }), tell),
    );
    [running, button.textContent] = [null, title];
  };
  const button = h("button", { onclick }, title);
  return button;
}

/** Animates every panel side by side, and says in what the result differs from the screens. */
async function saveGif(episode, screens, { bounds: [start, stop], speed }, server, tell) {
  const across = (screen) => screen.field.layout.width * screen.panelCount;
  const shrink = Math.ceil(screens.reduce((sum, screen) => sum + across(screen), 0) / GIF_WIDTH);
  // Copies, so that a change on the page does not reach a GIF that is half made.
  const loaders = screens.map((screen) => {
    const [low, high] = screen.range ?? [];
    const width = Math.ceil(screen.field.layout.width / shrink);
    const query = { low, high, apart: screen.apart, width, budget: LOSSLESS_BYTES };
    return (rows) => screen.load(server, rows, query);
  });
  const end = Math.min(stop, start + GIF_FRAMES);
  let [gif, sheet, frames] = [null, null, 0];
  for (let step = start; step < end; step += ROWS_AT_ONCE) {
    const rows = episode.stretch(step, Math.min(ROWS_AT_ONCE, end - step));
    const found = await Promise.all(loaders.map((load) => load(rows)));
    for (const cells of found[0].map((_, at) => found.map((own) => own[at]))) {
      if (!cells.some(({ state }) => state === VALUE)) continue;
      const panels = cells.flatMap((cell) => cell.panels);
      if (!gif) {
        const width = panels.reduce((sum, panel) => sum + panel.width, 0);
        const height = Math.max(...panels.map((panel) => panel.height));
        const zoom = Math.max(1, Math.floor(Math.min(GIF_SIDE / height, (4 * GIF_SIDE) / width)));
        sheet = h("canvas", { width, height }).getContext("2d", { willReadFrequently: true });
        gif = new Gif(width, height, zoom, speed);
      }
      panels.reduce((left, panel) => (sheet.drawImage(panel, left, 0), left + panel.width), 0);
      gif.add(sheet.getImageData(0, 0, sheet.canvas.width, sheet.canvas.height));
      frames++;
    }
    tell(`Frame ${count(frames)} of ${count(end - start)}`);
  }
  if (gif) save(gif.finish(), `${episode.id}.gif`);
  return [
    frames < episode.stop &&
      `The GIF has ${count(frames)} of the episode's ${count(episode.stop)} frames: those held from step ${count(start)} to ${count(end - 1)}.`,
    shrink > 1 && `Its pictures are at 1/${shrink} of their size.`,
    speed > GIF_SPEED && `It plays at ${GIF_SPEED} frames a second, the most that a GIF can.`,
  ];
}

/** The `buttons`, and a `note` on what they saved. `choice()` gives the `bounds` and the `speed`. */
export function downloads(view, episode, screens, choice) {
  const note = h("p.note", { role: "status", hidden: true });
  const npz = taskButton(view, "Download .npz", async (server, tell) => {
    const onProgress = (...counts) => tell(progress(...counts));
    // A plain link could not carry the token.
    const file = await server
      .with({ onProgress })
      .blob(viewerPath(view.name, "episodes", episode.id, "npz"));
    save(file, `${episode.id}.npz`);
  });
  const gif = taskButton(view, "Download GIF", async (server, tell) => {
    say(note, (await saveGif(episode, screens, choice(), server, tell)).filter(Boolean).join(" "));
  });
  return { buttons: [npz, screens.length > 0 && gif], note };
}
