// The step that an episode's pictures and charts all show, and the controls that move it.

import { h, select } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { onKeys } from "../lib/keys.js";

const SPEEDS = [2, 5, 15, 30, 60, 240];
const DEFAULT_SPEED = 15;
const LEAP = 10;

/** It moves only when it is told to, or plays or follows: not when its row is erased. */
export class Playhead {
  playing = false;
  #frame = 0;

  /** With no `step`, a running episode is followed. `isBusy()` holds play back for data. */
  constructor(episode, step, fps, { onMove, isBusy, signal }) {
    Object.assign(this, { episode, onMove, isBusy, signal });
    this.following = step === null && episode.running;
    this.step = step ?? (this.following ? episode.stop - 1 : episode.first);
    this.speed = typeof fps === "number" && fps >= 0.1 && fps <= 1000 ? fps : DEFAULT_SPEED;
    this.element = this.#controls();
    const stride = ({ shiftKey }) => (shiftKey ? LEAP : 1);
    onKeys(signal, {
      " ": () => this.#playOrPause(),
      ArrowLeft: (event) => this.#seekHeld(this.step - stride(event)),
      ArrowRight: (event) => this.#seekHeld(this.step + stride(event)),
      Home: () => this.#seekHeld(0),
      End: () => this.#seekHeld(Infinity),
      g: () => this.number.focus(),
      l: () => episode.running && this.#follow(),
    });
  }

  /** The step to load. While following, `step` is the one that has been loaded. */
  get wanted() {
    return this.following ? this.episode.stop - 1 : this.step;
  }

  /** Call it whenever the episode's rows have changed. */
  refresh() {
    if (!this.episode.running) Object.assign(this, { step: this.wanted, following: false });
    this.#draw();
    this.onMove();
  }

  /** Call it when a step has been drawn. */
  reached(step) {
    if (this.following) this.step = step;
    this.#draw();
  }

  seek(step) {
    this.#set({ step, playing: false, following: false });
  }

  #seekHeld(step) {
    this.seek(Math.max(this.episode.first, Math.min(this.episode.stop - 1, step)));
  }

  #set(state) {
    cancelAnimationFrame(this.#frame);
    Object.assign(this, state);
    this.refresh();
  }

  #draw() {
    const { first, stop, running } = this.episode;
    Object.assign(this.slider, { min: first, max: stop - 1, value: this.step });
    // Setting it, even to what it has, would undo a selection or the digits being typed.
    const typing = document.activeElement === this.number;
    if (!typing && this.number.valueAsNumber !== this.step) this.number.value = this.step;
    this.total.textContent = `of ${count(stop - 1)}`;
    const action = this.playing || this.following ? "Pause" : "Play";
    if (this.toggle.textContent !== action) this.toggle.textContent = action;
    Object.assign(this.live, { hidden: !running, ariaPressed: this.following });
  }

  #playOrPause() {
    const { episode } = this;
    if (this.playing || this.following) return this.seek(this.step);
    const again = this.step >= episode.stop - 1 && !episode.running;
    this.#set({ step: again ? episode.first : this.step, playing: true });
    let [before, owed] = [performance.now(), 0];
    const tick = (now) => {
      if (this.signal.aborted) return;
      this.#frame = requestAnimationFrame(tick);
      // Time in a hidden tab, or spent waiting for data, is not made up for with a jump.
      owed += (Math.max(0, Math.min(100, now - before)) * this.speed) / 1000;
      before = now;
      const steps = Math.floor(owed);
      owed -= steps;
      if (!steps || this.isBusy()) return;
      this.step = Math.max(episode.first, Math.min(episode.stop - 1, this.step + steps));
      if (this.step < episode.stop - 1) this.refresh();
      else this.#set({ playing: false, following: episode.running });
    };
    this.#frame = requestAnimationFrame(tick);
  }

  #follow() {
    this.#set({ playing: false, following: !this.following });
  }

  #controls() {
    this.toggle = h("button.primary.play", { onclick: () => this.#playOrPause(), title: "Space" });
    this.slider = h("input", { type: "range", "aria-label": "Step" });
    this.slider.addEventListener("input", () => this.seek(this.slider.valueAsNumber));
    this.number = h("input", {
      type: "number",
      min: 0,
      max: 2 ** 32,
      required: true,
      "aria-label": "Go to step",
    });
    const goToNumber = () => this.number.reportValidity() && this.seek(this.number.valueAsNumber);
    this.number.addEventListener("change", goToNumber);
    this.number.addEventListener("keydown", ({ key }) => {
      if (key !== "Enter") return;
      goToNumber();
      this.number.blur();
    });
    // The number beside a picture must be that picture's.
    this.number.addEventListener("focus", () => {
      this.seek(this.step);
      this.number.select();
    });
    this.number.addEventListener("blur", () => this.#draw());
    this.total = h("span");
    this.live = h("button", { onclick: () => this.#follow(), title: "L" }, "Follow live");
    const onchange = ({ target }) => (this.speed = Number(target.value));
    const speeds = [...new Set([...SPEEDS, this.speed])].sort((a, b) => a - b);
    const choices = speeds.map((speed) => [speed, `${speed} steps/s`]);
    const speed = select({ "aria-label": "Speed", onchange }, choices, this.speed);
    const position = h("span.position", null, "Step", this.number, this.total);
    return h("div.card.transport", null, this.toggle, this.slider, position, speed, this.live);
  }
}
