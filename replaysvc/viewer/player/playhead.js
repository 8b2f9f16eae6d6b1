// The step that an episode's pictures and charts all show, and the controls that move it.

import { h, select } from "../lib/dom.js";
import { count } from "../lib/format.js";

const SPEEDS = [2, 5, 15, 30, 60, 240];
const DEFAULT_SPEED = 15;
const LEAP = 10;

export class Playhead {
  playing = false;
  speed = DEFAULT_SPEED;
  #frame = 0;

  /** With no `step`, a running episode is followed. `isLoaded(step)` holds play back for data. */
  constructor(episode, step, { onMove, isLoaded, signal }) {
    Object.assign(this, { episode, onMove, isLoaded, signal });
    this.following = step === null && episode.running;
    this.step = step ?? episode.first;
    this.element = this.#controls();
    addEventListener("keydown", (event) => this.#key(event), { signal });
  }

  /** Call it whenever the episode's rows have changed. */
  refresh() {
    const { first, stop, running } = this.episode;
    this.step = this.following ? stop - 1 : Math.max(first, Math.min(stop - 1, this.step));
    this.following &&= running;
    Object.assign(this.slider, { min: first, max: stop - 1, value: this.step });
    this.position.textContent = `Step ${count(this.step)} of ${count(stop - 1)}`;
    const action = this.playing ? "Pause" : "Play";
    if (this.toggle.textContent !== action) this.toggle.textContent = action;
    Object.assign(this.live, { hidden: !running, ariaPressed: this.following });
    this.onMove();
  }

  seek(step) {
    this.#set({ step, playing: false, following: false });
  }

  #set(state) {
    cancelAnimationFrame(this.#frame);
    Object.assign(this, state);
    this.refresh();
  }

  #playOrPause() {
    const { first, stop } = this.episode;
    if (this.playing) return this.seek(this.step);
    this.#set({
      step: this.step === stop - 1 ? first : this.step,
      playing: true,
      following: false,
    });
    let [before, owed] = [performance.now(), 0];
    const tick = (now) => {
      if (this.signal.aborted) return;
      this.#frame = requestAnimationFrame(tick);
      // Time in a hidden tab, or spent waiting for data, is not made up for with a jump.
      owed += (Math.max(0, Math.min(100, now - before)) * this.speed) / 1000;
      before = now;
      const steps = Math.floor(owed);
      owed -= steps;
      if (!steps || !this.isLoaded(this.step)) return;
      this.step += steps;
      if (this.step < this.episode.stop - 1) this.refresh();
      else this.#set({ playing: false, following: this.episode.running });
    };
    this.#frame = requestAnimationFrame(tick);
  }

  #follow() {
    this.#set({ playing: false, following: !this.following });
  }

  #key(event) {
    const { target, key } = event;
    const ownsKeys =
      target.closest("select, dialog") ||
      (key === " " && target.closest("button, summary, [type=checkbox]"));
    if (ownsKeys || event.ctrlKey || event.metaKey || event.altKey) return;
    const stride = event.shiftKey ? LEAP : 1;
    const act = {
      " ": () => this.#playOrPause(),
      ArrowLeft: () => this.seek(this.step - stride),
      ArrowRight: () => this.seek(this.step + stride),
      Home: () => this.seek(0),
      End: () => this.seek(Infinity),
      l: () => this.#follow(),
    }[key];
    if (!act || (key === "l" && !this.episode.running)) return;
    event.preventDefault();
    act();
  }

  #controls() {
    this.toggle = h("button.primary.play", { onclick: () => this.#playOrPause(), title: "Space" });
    this.slider = h("input", { type: "range", "aria-label": "Step" });
    this.slider.addEventListener("input", () => this.seek(this.slider.valueAsNumber));
    this.position = h("span.position");
    this.live = h("button", { onclick: () => this.#follow(), title: "L" }, "Follow live");
    const onchange = ({ target }) => (this.speed = Number(target.value));
    const speeds = SPEEDS.map((speed) => [speed, `${speed} steps/s`]);
    const speed = select({ "aria-label": "Speed", onchange }, speeds, DEFAULT_SPEED);
    return h("div.card.transport", null, this.toggle, this.slider, this.position, speed, this.live);
  }
}
