// Shows one picture field of an episode at the playhead: one camera, with each frame of its stack.

import { remember } from "../lib/address.js";
import { fill, h } from "../lib/dom.js";
import { isPerEpisode, lacking } from "../lib/fields.js";
import { exact, fieldType, number } from "../lib/format.js";
import { devicePixels, loadPictures, paint, UNSET } from "../lib/rows.js";
import { inspect } from "./inspector.js";
import { Track } from "./track.js";

export class Screen {
  /** From black to white. Unless it has been set, the server fits it to the episode once. */
  range = null;
  #panels = h("div.panels.now");
  #note = h("span.note");
  #ends = ["black", "white"].map((end) =>
    h("input", {
      type: "number",
      step: "any",
      required: true,
      "aria-label": `Value shown as ${end}`,
    }),
  );
  #canvases = [];
  #step = null;

  /** `budget` is the bytes that a row may take losslessly. `onChange` must load the step again. */
  constructor(view, episode, field, { budget, onChange, onInspect }) {
    Object.assign(this, { view, episode, field, budget, onChange, onInspect });
    const { height, width, panels, channels } = field.layout;
    const ends = String(view.options[`range.${field.name}`]).split(",").map(parseFloat);
    if (ends.length === 2 && ends.every(Number.isFinite) && ends[0] < ends[1]) this.range = ends;
    this.apart = channels === 3 && view.options[`split.${field.name}`] === "true";
    const load = (server, rows) => this.load(server, rows, { width: this.width });
    this.track = new Track(episode, load, 4 * Math.min(height * width * panels, 1e6));
    this.track.isConstant = isPerEpisode(field);
    const title = h("span", null, h("strong.code", null, field.name), " ", this.#note);
    this.element = h(
      "figure.screen",
      null,
      this.#panels,
      h("figcaption.spread", null, title, this.#settings()),
    );
    this.#arrange(panels);
  }

  /** Of one panel. A tall picture is held to the window's height, and is narrower than its place. */
  get width() {
    const { width, height } = this.field.layout;
    return devicePixels(
      Math.min(this.#canvases[0].clientWidth || 320, (0.7 * innerHeight * width) / height),
    );
  }

  get panelCount() {
    return this.#canvases.length;
  }

  /** Pictures as this screen shows them. `query` gives their `width`. */
  async load(server, rows, query) {
    const { field, apart, budget, range } = this;
    const [low, high] = range ?? [];
    const settings = { field: field.name, episode: this.episode.id, apart, budget, low, high };
    const found = await loadPictures(server, this.view.name, { ...settings, ...query, rows });
    if (!this.range && found.some(({ state }) => state !== UNSET)) this.range = found[0].range;
    return found;
  }

  /** `row` is one of `load`'s, or null if there is none at this step. */
  show(step, row) {
    const present = row && row.state !== UNSET;
    this.#step = present ? step : null;
    this.#panels.classList.toggle("blank", !present);
    this.#note.textContent = [fieldType(this.field), ...(present ? this.#notes(row) : [])].join(
      " · ",
    );
    if (row?.state === UNSET) this.#note.append(" · ", h("strong", null, lacking(this.field)));
    this.#panels.dataset.lacking = row?.state === UNSET ? lacking(this.field) : "";
    if (present && row.panels.length !== this.#canvases.length) this.#arrange(row.panels.length);
    this.#canvases.forEach((canvas, panel) => {
      if (!present) return canvas.getContext("2d").reset();
      paint(canvas, row.panels[panel]).classList.toggle(
        "enlarged",
        row.scale === 1 && this.width >= 2 * canvas.width,
      );
    });
    if (present && !this.#ends.includes(document.activeElement)) {
      this.#ends.forEach((input, end) => (input.value = this.#rangeText(row)[end]));
    }
  }

  #rangeText({ range }) {
    return range.map((end) => exact(end, this.field.dtype === "bool" ? "uint8" : this.field.dtype));
  }

  #notes(row) {
    const { layout } = this.field;
    const total = layout.total * (this.apart ? 3 : 1);
    return [
      row.range.join() !== "0,255" && this.#rangeText(row).join(" to "),
      row.outside > 0 && `${number(100 * row.outside, 2)}% out of range`,
      total > row.panels.length && `the first ${row.panels.length} of ${total}`,
      (row.lossy || row.scale > 1) && "preview",
    ].filter(Boolean);
  }

  #change(settings) {
    Object.assign(this, settings);
    const { name } = this.field;
    if ("range" in settings) remember({ [`range.${name}`]: this.range?.join() });
    else remember({ [`split.${name}`]: this.apart || null });
    this.track.clear();
    this.onChange();
  }

  #settings() {
    const setRange = () => {
      const [low, high] = this.#ends.map((input) => input.valueAsNumber);
      this.#ends[1].setCustomValidity(low >= high ? "White must be above black." : "");
      if (this.#ends.every((input) => input.reportValidity())) this.#change({ range: [low, high] });
    };
    const fit = h("button", { onclick: () => this.#change({ range: null }) }, "Fit");
    // Three channels may be three grey frames, and the shape cannot tell.
    const onchange = ({ target }) => this.#change({ apart: target.checked });
    const split = h(
      "label.check",
      null,
      h("input", { type: "checkbox", checked: this.apart, onchange }),
      "Split channels",
    );
    const range = h("span.check", { onchange: setRange }, this.#ends[0], "to", this.#ends[1], fit);
    const controls = h("div.row.tight", null, range, this.field.layout.channels === 3 && split);
    return h("details.note", null, h("summary", null, "Range"), controls);
  }

  #arrange(length) {
    const { name, layout } = this.field;
    const panel = (_, index) => {
      const label = name + (length > 1 ? `, ${index + 1} of ${length}` : "");
      const canvas = h("canvas.picture", {
        width: layout.width,
        height: layout.height,
        role: "img",
        "aria-label": label,
      });
      const onclick = () => {
        if (this.#step === null) return;
        this.onInspect(this.#step);
        inspect(this, this.#step, index);
      };
      return h("button.bare", { onclick, title: "Zoom in, and read pixels" }, canvas);
    };
    fill(this.#panels, Array.from({ length }, panel));
    this.#canvases = [...this.#panels.querySelectorAll("canvas")];
    const columns = length === 3 ? 3 : Math.ceil(Math.sqrt(length));
    this.#panels.style.gridTemplateColumns = `repeat(${columns}, minmax(0, 1fr))`;
  }
}
