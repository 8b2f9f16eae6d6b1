// An episode's pictures, texts and charts. All of them move to a step together, once it has come.

import { Chart } from "../charts/chart.js";
import { fill, h, say } from "../lib/dom.js";
import { fieldsOf, isFlag, isRagged, isText, mayChange, rowBytes } from "../lib/fields.js";
import { count } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { loadValues, NO_ROW } from "../lib/rows.js";
import { Screen } from "./screen.js";
import { Track } from "./track.js";

const OPEN_CHARTS = 10;
const OPEN_ROW_BYTES = 4096;
const [BLOCK_BYTES, BLOCK_ROWS] = [32 << 10, 256];
// The bytes that a step's pictures may take in all, before they are sent as JPEG.
const LOSSLESS_BYTES = 96 << 10;
const MUTABLE_MILLISECONDS = 2000;
const PREFETCH_SECONDS = 0.5;
const LIKELY_LENGTH = 256;

const likelyBytes = (field) => rowBytes(field) * (isRagged(field) ? LIKELY_LENGTH : 1);

export class Stage {
  #notice = h("p.gone", { hidden: true });
  #values = null;
  #settings = 0;
  #ahead = null;
  #playhead = null;
  #onDrawn = null;
  /** Resolves when the first step has been drawn. */
  drawn = new Promise((resolve) => (this.#onDrawn = resolve));

  constructor(view, episode, chartTools) {
    Object.assign(this, { view, episode });
    const fields = fieldsOf(view);
    const pictures = fields.filter((field) => field.layout);
    const onSeek = (step) => this.#playhead.seek(step);
    const onChange = () => this.#changed();
    const budget = Math.floor(LOSSLESS_BYTES / pictures.length);
    this.screens = pictures.map(
      (field) => new Screen(view, episode, field, { budget, onChange, onInspect: onSeek }),
    );
    const chart = (field, index) => {
      const small = !isFlag(field) && rowBytes(field) <= OPEN_ROW_BYTES;
      const open = isText(field) || (index < OPEN_CHARTS && small);
      return new Chart(view, episode, field, open, { onToggle: onChange, onSeek });
    };
    this.charts = fields.filter((field) => !field.layout).map(chart);
    this.pane = new Pane(view, (wanted, server) => this.#load(wanted, server), { patient: true });
    const elements = (parts) => parts.map((part) => part.element);
    fill(
      this.pane.content,
      this.#notice,
      h(
        "div.stage",
        null,
        pictures.length > 0 && h("div.card.screens", null, elements(this.screens)),
        h("div.card.charts", null, chartTools, elements(this.charts)),
      ),
    );
    if (fields.some(mayChange)) this.#keepMutableFresh();
  }

  /** Goes to where the playhead is. */
  show(playhead) {
    const { wanted: step, playing, following, speed } = (this.#playhead = playhead);
    const held = this.episode.first <= step && step < this.episode.stop;
    if (!playing) this.#ahead?.abort();
    this.pane.show({ step, held, settings: this.#settings }, following);
    if (!playing || !held) return;
    if (!this.#ahead || this.#ahead.signal.aborted) this.#ahead = new AbortController();
    const server = this.view.server.with({ signal: this.#ahead.signal });
    for (const track of this.#tracks()) track?.prefetch(server, step, speed * PREFETCH_SECONDS);
  }

  #changed() {
    this.#settings++;
    if (this.#playhead) this.show(this.#playhead);
  }

  /** That of the open charts' values if there are any, and each screen's. */
  #tracks() {
    const fields = this.charts.filter((chart) => chart.element.open).map((chart) => chart.field);
    const key = JSON.stringify(fields.map(({ name }) => name));
    if (key !== this.#values?.key) {
      const size = fields.reduce((sum, field) => sum + likelyBytes(field), 1);
      const block = Math.max(1, Math.min(BLOCK_ROWS, Math.floor(BLOCK_BYTES / size)));
      const load = (server, rows) => loadValues(server, this.view.name, fields, rows);
      const track = new Track(this.episode, load, size + 200 * fields.length, block);
      this.#values = { key, track: fields.length ? track : null };
    }
    return [this.#values.track, ...this.screens.map((screen) => screen.track)];
  }

  async #load({ step, held }, server) {
    const rows = held
      ? await Promise.all(this.#tracks().map((track) => track?.row(server, step)))
      : [];
    const [values, ...pictures] = rows;
    const cells = [...(values?.values() ?? []), ...pictures];
    const gone = !held || cells.some(({ state }) => state === NO_ROW);
    return () => {
      const late = step >= this.episode.stop;
      const why = late ? "is not in this episode" : "has been erased";
      say(this.#notice, gone ? `Step ${count(step)} ${why}.` : "");
      this.pane.element.dataset.step = step;
      this.screens.forEach((screen, at) => screen.show(step, gone ? null : pictures[at]));
      this.charts.forEach((chart) => chart.show(step, gone ? null : values?.get(chart.field.name)));
      this.#playhead.reached(step);
      this.#onDrawn();
    };
  }

  #keepMutableFresh() {
    let last = performance.now();
    this.view.watch(({ old }) => {
      if (old || this.pane.busy || performance.now() - last < MUTABLE_MILLISECONDS) return;
      last = performance.now();
      const changing = ({ field, element }) => mayChange(field) && element.open !== false;
      if (this.charts.some(changing)) this.#values?.track?.clear();
      for (const screen of this.screens.filter(changing)) screen.track.clear();
      this.pane.refresh();
    });
  }
}
