// What a page is given: its place in the document, the server, and a lifetime.

import { Server } from "./server.js";

const banner = document.getElementById("problem");

export class View {
  #ended = new AbortController();
  #problems = new Map();
  #onRefused;

  constructor(root, options, onRefused) {
    this.signal = this.#ended.signal;
    this.server = new Server(this.signal);
    Object.assign(this, { root, options });
    this.#onRefused = onRefused;
    banner.hidden = true;
  }

  close() {
    this.#ended.abort();
  }

  /** Runs `task`, and says whether it worked. Its error shows until that `key` next succeeds. */
  async attempt(key, task) {
    try {
      await task();
      this.#problems.delete(key);
    } catch (error) {
      if (this.signal.aborted) return false;
      if (error.status === undefined) console.error(error);
      if (error.status === 401) this.#onRefused();
      else this.#problems.set(key, error.message);
    }
    if (this.signal.aborted) return false;
    const text = [...new Set(this.#problems.values())].join("\n");
    // A screen reader would announce it again if it were set again.
    if (banner.textContent !== text) banner.textContent = text;
    banner.hidden = !text;
    return !this.#problems.has(key);
  }

  /** Runs `task` now and after each pause, while the tab is visible, until it returns false. */
  async poll(milliseconds, task) {
    let more = true;
    for (let first = true; more && !this.signal.aborted; first = false) {
      const began = performance.now();
      if (first || !document.hidden) {
        await this.attempt(task, async () => (more = (await task()) !== false));
      }
      // A busy server is asked less often.
      const pause = Math.max(milliseconds, Math.min(10_000, 4 * (performance.now() - began)));
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
  }

  /** A function that runs `task` soon, never twice at once, and once more if called meanwhile. */
  latest(task) {
    let [running, again] = [null, false];
    const drain = async () => {
      while (again && !this.signal.aborted) {
        again = false;
        await this.attempt(task, task);
      }
      running = null;
    };
    return () => {
      again = true;
      return (running ??= Promise.resolve().then(drain));
    };
  }

  /** Of one dataset, or with no name of all. */
  async status(dataset) {
    const status = await this.server.json("viewer/api/status", { query: { dataset } });
    status.may_write &&= !status.datasets.some(({ snapshot }) => snapshot);
    document.getElementById("access").hidden = status.may_write;
    return status;
  }
}
