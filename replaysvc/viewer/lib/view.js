// What a page is given: its place in the document, the server, its status, and a lifetime.

import { current } from "./address.js";
import { fill, h } from "./dom.js";
import { Server } from "./server.js";

const banner = document.getElementById("problem");

export class View {
  root = h("div.stack");
  options = current().options;
  #ended = new AbortController();
  #listeners = [];

  /** `name` is the dataset's, if any. What a page puts into `kept` outlasts its being made anew. */
  constructor(watcher, status, name, kept) {
    Object.assign(this, { watcher, status, name, kept, signal: this.#ended.signal });
    this.server = new Server({
      signal: this.signal,
      identity: this.dataset?.identity,
      urgent: true,
    });
    this.mayWrite = status.may_write && !this.dataset?.snapshot_of;
    this.about = JSON.parse(this.dataset?.about || "{}");
  }

  /** What the last status said of the page's dataset. */
  get dataset() {
    return this.name === undefined ? undefined : this.status.datasets[0];
  }

  close() {
    this.#ended.abort();
    banner.hidden = true;
  }

  update(status) {
    this.status = status;
    for (const listener of this.#listeners) listener(status);
  }

  /** Calls `listener` with the status now, and with each later one. */
  watch(listener) {
    this.#listeners.push(listener);
    listener(this.status);
  }

  /** Runs something that the user asked for. Its error shows until the next such thing. */
  async attempt(task) {
    banner.hidden = true;
    try {
      await task();
    } catch (error) {
      if (this.signal.aborted || error.name === "AbortError") return;
      if (error.status === undefined) console.error(error);
      const again = h("button.small", { onclick: () => this.attempt(task) }, "Try again");
      const close = h("button.small", { onclick: () => (banner.hidden = true) }, "Dismiss");
      const text = error.silent ? "What you asked for got no answer." : error.message;
      fill(banner, h("span", null, text), error.silent && again, close).hidden = false;
    }
    this.watcher.askNow();
  }
}
