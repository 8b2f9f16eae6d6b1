// Asks the server for its status again and again, and says so on every page while none comes.

import { say } from "./dom.js";
import { timeOfDay } from "./format.js";
import { lastHeard, Server } from "./server.js";

const SILENT_AFTER = 3000;
// The connection may have died with a tunnel, so a new one is tried.
const ASK_ANEW_AFTER = 8000;
const banner = document.getElementById("silence");

/** Sends the event "back" when a silent server answers again. */
export class Watcher extends EventTarget {
  /** Milliseconds between a status and the next request. */
  pause = 1000;
  #closed = false;
  #asking = null;
  #wake = () => {};
  #hurried = false;
  #status = null;
  #old = false;

  /** `onStatus` also gets the last one again, with `old` set to its time, when none comes. */
  constructor(query, onRefused, onStatus) {
    super();
    Object.assign(this, { query, onRefused, onStatus });
    const check = setInterval(() => this.#check(), 250);
    const shown = () => this.askNow();
    document.addEventListener("visibilitychange", shown);
    this.#poll().finally(() => {
      clearInterval(check);
      document.removeEventListener("visibilitychange", shown);
    });
  }

  askNow() {
    this.#hurried = true;
    this.#wake();
  }

  close() {
    this.#closed = true;
    this.#asking?.controller.abort();
    this.#wake();
  }

  async #poll() {
    for (let first = true; !this.#closed; first = false) {
      this.#hurried = false;
      if (first || !document.hidden) await this.#ask();
      if (this.#hurried || this.#closed) continue;
      await new Promise((wake) => setTimeout((this.#wake = wake), this.pause));
    }
  }

  async #ask() {
    const controller = new AbortController();
    this.#asking = { controller, since: Date.now() };
    const server = new Server({ signal: controller.signal, unqueued: true });
    const [before] = this.#status?.datasets ?? [];
    const query = { ...this.query, about_digest: before?.about_digest };
    let status;
    try {
      status = await server.json("viewer/api/status", { query });
    } catch (error) {
      if (controller.signal.aborted) return;
      if (error.status !== 401) return this.#markOld(!error.silent && error.message);
      this.#announce("");
      return this.onRefused();
    } finally {
      this.#asking = null;
    }
    if (this.#closed) return;
    // It is sent only when it has changed.
    if (before && status.datasets.length) status.datasets[0].about ??= before.about;
    this.#status = { ...status, at: Date.now() };
    this.#announce("");
    this.onStatus(this.#status);
    if (this.#old) this.dispatchEvent(new Event("back"));
    this.#old = false;
  }

  #check() {
    if (!this.#asking || this.#closed) return;
    const silence = Date.now() - Math.max(this.#asking.since, lastHeard());
    if (silence > SILENT_AFTER) this.#markOld();
    if (silence > ASK_ANEW_AFTER) this.#asking.controller.abort();
  }

  #markOld(refusal) {
    const since = timeOfDay(this.#status?.at ?? lastHeard());
    const cause = refusal || `No answer from the server since ${since}.`;
    this.#announce(cause + (this.#status ? " What is shown is old." : ""));
    if (!this.#old && this.#status) this.onStatus({ ...this.#status, old: since });
    this.#old = true;
  }

  #announce(text) {
    say(banner, text);
    document.body.classList.toggle("old", Boolean(text));
  }
}
