// The chart of one field of an episode, with the playhead on it. It loads nothing while folded.

import { fill, h, percent } from "../lib/dom.js";
import { rowBytes } from "../lib/fields.js";
import { count, fieldType } from "../lib/format.js";
import { plot, ticks } from "./plot.js";
import { drawSeries } from "./series.js";

// With a full span of rows, this much takes 64 MB.
const MAX_ROW_BYTES = 32 << 10;

export class Chart {
  #readout = h("span.readout");
  #body = h("div");
  #cursor = h("div.cursor");
  #span = null;
  #series = null;

  constructor(track, open, { onOpen, onSeek }) {
    Object.assign(this, { track, onSeek });
    const title = [
      h("strong.code", null, track.name),
      h("span.note", null, fieldType(track.field)),
    ];
    const summary = h("summary", null, title, this.#readout);
    this.element = h("details.chart", { open, ontoggle: onOpen }, summary, this.#body);
    // On the body, which stays, because a live chart's plot is replaced in the middle of a drag.
    this.#body.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || !this.#series) return;
      this.#body.setPointerCapture(event.pointerId);
      this.#point(event);
    });
    this.#body.addEventListener("pointermove", (event) => {
      if (this.#body.hasPointerCapture(event.pointerId)) this.#point(event);
    });
  }

  /** Loads and draws the rows from `start` up to `stop`, unless they are what it shows. */
  async cover([start, stop]) {
    const { track } = this;
    if (!this.element.open || String(this.#span) === String([start, stop])) return;
    if (rowBytes(track.field) > MAX_ROW_BYTES) {
      fill(this.#body, h("p.note", null, "Its rows are too large to chart. The .npz has them."));
      return;
    }
    await track.load(start, stop);
    const rows = Array.from({ length: stop - start }, (_, index) => track.row(start + index));
    [this.#span, this.#series] = [[start, stop], drawSeries(track.field, rows)];
    const across = ticks(start, stop - 1, 8, 1).map((step) => [this.#share(step), count(step)]);
    const about = `${track.name} from step ${count(start)} to ${count(stop - 1)}`;
    fill(
      this.#body,
      plot(about, { across, down: this.#series.down }, this.#series.marks, this.#cursor),
    );
  }

  show(step) {
    const share = this.#span ? this.#share(step) : -1;
    const row = this.element.open && share > 0 && share < 1 && this.track.row(step);
    this.#cursor.hidden = !row;
    this.#cursor.style.left = percent(share);
    fill(this.#readout, row ? this.#series.describe(row) : null);
  }

  #share(step) {
    const [start, stop] = this.#span;
    return (step - start + 0.5) / (stop - start);
  }

  #point({ clientX }) {
    const [start, stop] = this.#span;
    const { left, width } = this.#cursor.parentElement.getBoundingClientRect();
    const step = start + Math.floor(((clientX - left) / width) * (stop - start));
    this.onSeek(Math.max(start, Math.min(stop - 1, step)));
  }
}
