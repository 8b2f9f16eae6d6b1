// The chart of one field of an episode, with its values at the playhead. It loads nothing while
// folded.

import { remember } from "../lib/address.js";
import { fill, h, percent } from "../lib/dom.js";
import {
  elementName,
  elements,
  isPerEpisode,
  isRagged,
  isText,
  mayChange,
  shaped,
} from "../lib/fields.js";
import { count, exact, fieldType } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { VALUE } from "../lib/rows.js";
import { plot, ticks } from "./plot.js";
import { loadSeries } from "./series.js";
import { describe, findElements } from "./values.js";

const MAX_PICKED = 8;
const MAX_LISTED = 64;
const MUTABLE_MILLISECONDS = 2000;

export class Chart {
  #readout = h("span.readout.now");
  #cursor = h("div.cursor");
  #list = h("details.elements");
  // For each element that is listed, the place of its value.
  #listed = new Map();
  #wanted = null;
  #drawn = null;
  #moment = null;
  #relist = null;

  constructor(view, episode, field, open, { onToggle, onSeek }) {
    Object.assign(this, { view, episode, field, onSeek });
    const given = String(view.options[`pick.${field.name}`] ?? "").match(/\d+/g) ?? [];
    // Other fields have no line for each element.
    this.mayPick = !isRagged(field) && !isPerEpisode(field);
    this.picked = this.mayPick ? given.map(Number) : [];
    this.pane = new Pane(view, (wanted, server) => this.#load(wanted, server), { lazy: true });
    if (mayChange(field)) this.pane.keepFresh(MUTABLE_MILLISECONDS);
    const title = [h("strong.code", null, field.name), h("span.note", null, fieldType(field))];
    this.element = h(
      "details.chart",
      { open: open || given.length > 0, ontoggle: onToggle },
      h("summary", null, title, this.#readout),
      !isText(field) && !isPerEpisode(field) && elements(field) > 0 && this.pane.element,
      (elements(field) > 1 || isRagged(field)) && this.#elementList(),
    );
    // On the content, which stays, because a live chart's plot is replaced in the middle of a drag.
    const { content } = this.pane;
    content.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || !this.#drawn) return;
      content.setPointerCapture(event.pointerId);
      this.#point(event);
    });
    content.addEventListener("pointermove", (event) => {
      if (content.hasPointerCapture(event.pointerId)) this.#point(event);
    });
  }

  /** Draws the rows from the first of `bounds` up to the second. */
  cover(bounds, quietly) {
    this.#wanted = bounds;
    this.pane.show({ bounds, picked: this.picked }, quietly);
  }

  /** `cell` has the field's `state` and `values` at that step, if there are any. */
  show(step, cell) {
    const length = this.#moment?.cell?.values.length;
    this.#moment = { step, cell };
    if (isRagged(this.field) && this.#list.open && length !== cell?.values.length)
      return this.#relist();
    const share = this.#drawn ? this.#share(step) : -1;
    this.#cursor.hidden = !(share > 0 && share < 1);
    this.#cursor.style.left = percent(share);
    const lines = this.picked.length ? this.picked : this.#drawn?.lines;
    fill(
      this.#readout,
      cell &&
        describe(
          this.field,
          cell,
          lines?.filter((at) => at < elements(this.field)),
        ),
    );
    for (const [element, place] of this.#list.open ? this.#listed : []) {
      place.textContent =
        cell?.state === VALUE ? exact(cell.values[element], this.field.dtype) : "–";
    }
  }

  #showAgain() {
    if (this.#moment) this.show(this.#moment.step, this.#moment.cell);
  }

  async #load({ bounds: [start, stop], picked }, server) {
    const { view, episode, field } = this;
    const query = {
      field: field.name,
      episode: episode.id,
      rows: episode.stretch(start, stop - start),
      element: picked,
    };
    const { marks, down, lines } = await loadSeries(
      server,
      view.name,
      query,
      this.element.clientWidth - 64,
    );
    return () => {
      this.#drawn = { start, stop, lines: picked.length ? undefined : lines };
      const across = ticks(start, stop - 1, 8, 1).map((step) => [this.#share(step), count(step)]);
      const about = `${field.name} from step ${count(start)} to ${count(stop - 1)}`;
      fill(this.pane.content, plot(about, { across, down }, marks, this.#cursor));
      this.#showAgain();
    };
  }

  #elementList() {
    const grid = h("div.values.now");
    let { field } = this;
    const search = h("input", {
      type: "search",
      placeholder: "name or index",
      "aria-label": `Find an element of ${field.name}`,
    });
    const entry = (element) => {
      const [ariaPressed, value] = [String(this.picked.includes(element)), h("span.code")];
      this.#listed.set(element, value);
      const name = h("span.note", null, elementName(field, element));
      if (!this.mayPick) return h("span", null, name, " ", value);
      const onclick = () => this.#pick(element);
      const attributes = {
        onclick,
        "aria-pressed": ariaPressed,
        "data-element": element,
        title: "Chart it",
      };
      return h("button", attributes, name, " ", value);
    };
    const list = () => {
      field = shaped(this.field, this.#moment?.cell?.values ?? []);
      const found = findElements(field, search.value);
      const more =
        found.length > MAX_LISTED
          ? `and ${count(found.length - MAX_LISTED)} more`
          : !found.length && "None.";
      this.#listed.clear();
      fill(grid, found.slice(0, MAX_LISTED).map(entry), more && h("span.note", null, more));
      this.#showAgain();
    };
    this.#relist = list;
    search.addEventListener("input", list);
    this.#list.addEventListener("toggle", list);
    return fill(
      this.#list,
      h("summary.note", null, "Elements"),
      (elements(field) > MAX_PICKED || isRagged(field)) && search,
      grid,
    );
  }

  #pick(element) {
    const others = this.picked.filter((other) => other !== element);
    this.picked =
      others.length < this.picked.length ? others : [...others, element].slice(-MAX_PICKED);
    for (const button of this.#list.querySelectorAll("button")) {
      button.ariaPressed = this.picked.includes(Number(button.dataset.element));
    }
    remember({ [`pick.${this.field.name}`]: this.picked.join() });
    this.cover(this.#wanted);
    this.#showAgain();
  }

  #share(step) {
    const { start, stop } = this.#drawn;
    return (step - start + 0.5) / (stop - start);
  }

  #point({ clientX }) {
    const { start, stop } = this.#drawn;
    const { left, width } = this.#cursor.parentElement.getBoundingClientRect();
    const step = start + Math.floor(((clientX - left) / width) * (stop - start));
    this.onSeek(Math.max(start, Math.min(stop - 1, step)));
  }
}
