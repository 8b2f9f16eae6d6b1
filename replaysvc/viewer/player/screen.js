// Shows one picture field of an episode at the playhead: one camera, with each frame of its stack.

import { fill, h } from "../lib/dom.js";
import { fieldType, number } from "../lib/format.js";
import { Painter } from "./painter.js";

export class Screen {
  #panels = h("div.panels");
  #note = h("span.note");
  #canvases = [];
  #step = null;

  constructor(track) {
    this.track = track;
    track.onLoad = (values) => this.painter.fit(values);
    this.#arrange(false);
    // Three channels may be three grey frames, and the shape cannot tell.
    const onchange = ({ target }) => this.#arrange(target.checked);
    const split =
      this.painter.layout.coloured &&
      h("label.note.check", null, h("input", { type: "checkbox", onchange }), "Split channels");
    const title = h("span", null, h("strong.code", null, track.name), " ", this.#note);
    this.element = h(
      "figure.screen",
      null,
      this.#panels,
      h("figcaption.spread", null, title, split),
    );
  }

  show(step) {
    const row = this.track.row(step);
    this.#step = step;
    this.#panels.ariaBusy = !row;
    if (!row) return;
    this.painter.fit(row);
    this.#canvases.forEach((canvas, panel) => this.painter.paint(canvas, row, panel));
    const { layout, range } = this.painter;
    const notes = [fieldType(this.track.field)];
    if (range.join() !== "0,255") notes.push(`${number(range[0], 3)} to ${number(range[1], 3)}`);
    if (layout.total > layout.panels.length)
      notes.push(`the first ${layout.panels.length} of ${layout.total}`);
    this.#note.textContent = notes.join(" · ");
  }

  #arrange(apart) {
    this.painter = new Painter(this.track.field, apart);
    const { panels } = this.painter.layout;
    const label = (index) =>
      this.track.name + (panels.length > 1 ? `, ${index + 1} of ${panels.length}` : "");
    this.#canvases = panels.map((_, index) => this.painter.canvas(label(index)));
    const columns = panels.length === 3 ? 3 : Math.ceil(Math.sqrt(panels.length));
    this.#panels.style.gridTemplateColumns = `repeat(${columns}, 1fr)`;
    fill(this.#panels, this.#canvases);
    if (this.#step !== null) this.show(this.#step);
  }
}
