// Which of an episode's steps its charts cover, and the controls that zoom and search them.

import { remember, whole } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { elementName, fieldsOf } from "../lib/fields.js";
import { count, exact } from "../lib/format.js";
import { onKeys } from "../lib/keys.js";
import { viewerPath } from "../lib/server.js";

const [FEWEST_ROWS, FOLLOWED_ROWS, USUAL_ROWS, MOST_ROWS] = [8, 2000, 100_000, 1 << 22];
const ZOOM = 4;
const SOUGHT = { flaw: "NaN or infinity", reward: "non-zero reward" };

function foundInWords(fields, found) {
  const inField = ([name, { count: all, elements: places, values }]) => {
    const field = fields.find((own) => own.name === name);
    const one = (element, at) =>
      `${name}${field.shape.length ? elementName(field, element) : ""} is ${exact(values[at], field.dtype)}`;
    const more = all > places.length ? [`and ${count(all - places.length)} more`] : [];
    return [...places.map(one), ...more].join(", ");
  };
  return Object.entries(found).map(inField).join("; ");
}

export class Span {
  bounds = [0, 0];
  #note = h("span.note");
  #found = h("span.note", { role: "status" });
  #due = 0;
  #search = null;
  #named = null;

  /** `onChange(bounds, quietly)` is told the start and the stop. */
  constructor(view, episode, onChange) {
    Object.assign(this, { view, episode, onChange });
    this.size = whole(view.options.zoom, FEWEST_ROWS, MOST_ROWS, null);
    const zoom = (factor) => () => this.#resize((this.bounds[1] - this.bounds[0]) * factor);
    const find =
      (what) =>
      ({ shiftKey }) =>
        view.attempt(() => this.#find(what, shiftKey));
    const keys = { "+": zoom(1 / ZOOM), "=": zoom(1 / ZOOM), "-": zoom(ZOOM) };
    onKeys(view.signal, { ...keys, n: find("flaw"), r: find("reward") });
    const button = (title, onclick) => h("button.small", { onclick }, title);
    this.element = h(
      "div.row.tight.tools",
      null,
      button("Zoom in", keys["+"]),
      button("Zoom out", keys["-"]),
      button("Whole episode", () => this.#resize(MOST_ROWS)),
      button("Next NaN", find("flaw")),
      button("Next reward", find("reward")),
      this.#note,
      this.#found,
    );
  }

  /** Keeps the playhead in sight. The bounds stay the same for as long as it is. */
  follow(playhead, resized = false) {
    const [{ first, stop }, { following }] = [this.episode, (this.playhead = playhead)];
    const step = Math.max(first, Math.min(stop - 1, playhead.wanted));
    const size = this.size ?? (following ? FOLLOWED_ROWS : USUAL_ROWS);
    const inSight = this.bounds[0] <= step && step < this.bounds[0] + size && !resized;
    const start = Math.max(
      first,
      Math.min(stop - size, inSight && !following ? this.bounds[0] : step - (size >> 1)),
    );
    const bounds = [start, Math.min(stop, start + size)];
    if (playhead.step !== this.foundAt) [this.#found.textContent, this.#named] = ["", null];
    // A growing episode's charts are drawn again once a second, and a long one's less often.
    const growing = (inSight || following) && this.bounds[1] > 0 && !resized;
    if (String(bounds) === String(this.bounds) || (growing && performance.now() < this.#due))
      return;
    [this.bounds, this.#due] = [
      bounds,
      performance.now() + Math.max(900, (bounds[1] - start) / 20),
    ];
    const all = bounds[1] - start === stop - first;
    this.#note.textContent = all ? "" : `Steps ${count(start)} to ${count(bounds[1] - 1)}`;
    this.onChange(bounds, growing);
  }

  #resize(rows) {
    const { first, stop } = this.episode;
    this.size = rows >= stop - first ? MOST_ROWS : Math.max(FEWEST_ROWS, Math.round(rows));
    remember({ zoom: this.size });
    this.follow(this.playhead, true);
  }

  async #find(what, backward) {
    const { view, playhead } = this;
    this.#search?.abort();
    this.#search = new AbortController();
    const server = view.server.with({ signal: this.#search.signal });
    const path = viewerPath(view.name, "episodes", this.episode.id, "find");
    // A NaN at this very step is the first to be found, unless the last search has named it.
    const isPast = what === "reward" || this.#named === playhead.step;
    playhead.seek((this.foundAt = playhead.step));
    let found = { next: playhead.step + (isPast ? (backward ? -1 : 1) : 0) };
    while (found.next !== undefined) {
      this.#found.textContent = `Looking from step ${count(found.next)}…`;
      found = await server.json(path, { query: { what, backward, row: found.next } });
      // The user has moved on.
      if (playhead.step !== this.foundAt) return;
    }
    if (found.fields) playhead.seek((this.foundAt = found.row));
    if (found.fields && what === "flaw") this.#named = found.row;
    this.#found.textContent = found.fields
      ? foundInWords(fieldsOf(view), found.fields)
      : `No ${SOUGHT[what]} ${backward ? "before" : "after"} this step`;
  }
}
