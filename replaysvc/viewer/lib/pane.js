// A part of a page that comes from the server. It never passes off one thing as another: while
// what it has is not what was asked for, it says that it is loading, or why that failed.

import { fill, h } from "./dom.js";
import { progress } from "./format.js";

const NEAR = "200px";

export class Pane {
  content = h("div.content");
  #note = h("div.pane-note");
  element = h("div.pane", null, this.content, this.#note);
  #wanted;
  #key = null;
  #due = false;
  #failed = false;
  #loading = null;
  #visible;
  #took = 0;

  /**
   * `load(wanted, server)` fetches, and returns a function that draws into `content`.
   * A `lazy` pane loads only while it is on the screen. A `patient` one finishes a load before
   * it begins the next, so that it shows something however fast it is asked for more.
   */
  constructor(view, load, { lazy = false, patient = false, signal } = {}) {
    Object.assign(this, { view, load, patient });
    this.signal = AbortSignal.any([view.signal, signal].filter(Boolean));
    this.element.classList.toggle("patient", patient);
    this.#visible = !lazy;
    if (lazy) this.#followVisibility();
    const resume = () => (this.#failed || this.#loading) && this.#restart();
    view.watcher.addEventListener("back", resume, { signal: this.signal });
  }

  get busy() {
    return this.element.ariaBusy === "true";
  }

  /** With `quietly`, what is there stays meanwhile. That suits content that says what it is. */
  show(wanted, quietly = false) {
    const key = JSON.stringify(wanted);
    if (key === this.#key) return this;
    const mark = !quietly || this.#key === null;
    [this.#wanted, this.#key, this.#due] = [wanted, key, true];
    if (mark) this.#setState("loading");
    if (mark && !this.patient) this.#loading?.abort();
    this.#run();
    return this;
  }

  /** Loads the same thing again, quietly. */
  refresh() {
    this.#due = this.#key !== null;
    this.#run();
  }

  /** Refreshes at most this often, and less if that is slow, if `version()` has changed. */
  keepFresh(milliseconds, version = Math.random) {
    let [last, shown] = [performance.now(), version()];
    this.view.watch(({ old }) => {
      const pause = Math.max(milliseconds, Math.min(10_000, 4 * this.#took));
      if (old || this.signal.aborted || this.#loading || performance.now() - last < pause) return;
      if (shown !== (shown = version()) || this.#failed) this.refresh();
      last = performance.now();
    });
    return this;
  }

  #restart() {
    if (this.#failed) this.#setState("loading");
    this.#loading?.abort();
    this.refresh();
  }

  async #run() {
    while (this.#due && this.#visible && !this.#loading && !this.signal.aborted) {
      const [key, began] = [this.#key, performance.now()];
      this.#due = false;
      this.#loading = new AbortController();
      const signal = AbortSignal.any([this.#loading.signal, this.signal]);
      const onProgress = (...counts) => this.busy && this.#say("Loading… ", progress(...counts));
      const server = this.view.server.with({ signal, onProgress, urgent: this.patient });
      try {
        const draw = await this.load(this.#wanted, server);
        signal.throwIfAborted();
        if (key === this.#key || !this.busy || !this.patient) this.#setState("ready");
        draw();
      } catch (error) {
        if (!signal.aborted) this.#fail(error);
      }
      [this.#loading, this.#took] = [null, performance.now() - began];
    }
  }

  #fail(error) {
    if (error.status === undefined) console.error(error);
    // What is there is still what was asked for, and the page says that it is old.
    if (!error.silent || this.busy) {
      this.#setState("failed");
      const retry = h("button", { onclick: () => this.#restart() }, "Try again");
      this.#say(h("span.bad", { role: "alert" }, error.message), retry);
    }
    this.#failed = true;
  }

  #setState(state) {
    this.#failed = false;
    this.element.ariaBusy = state === "loading";
    this.element.classList.toggle("failed", state === "failed");
    this.#say(state === "loading" && "Loading…");
  }

  #say(...parts) {
    fill(this.#note, parts);
  }

  #followVisibility() {
    const changed = (entries) => {
      this.#visible = entries.at(-1).isIntersecting;
      if (this.#visible) this.#run();
      else if (this.#loading) this.#restart();
    };
    const observer = new IntersectionObserver(changed, { rootMargin: NEAR });
    observer.observe(this.element);
    this.signal.addEventListener("abort", () => observer.disconnect());
  }
}
