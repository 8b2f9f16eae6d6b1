// Some of an episode's rows, kept around the playhead so that its length does not matter.

import { VALUE } from "../lib/rows.js";

const KEPT_BYTES = 96 << 20;
const MOST_AHEAD = 128;

export class Track {
  // By step: the rows, oldest first, and the loads that will bring more.
  #rows = new Map();
  #coming = new Map();
  /** Whether all rows have the same value, so that any will do. */
  isConstant = false;

  /**
   * `load(server, rows)` gives the rows that a stretch names. One takes about `rowBytes` of memory,
   * and `block` of them are fetched when one is wanted.
   */
  constructor(episode, load, rowBytes, block = 1) {
    Object.assign(this, { episode, load, block, kept: Math.max(4, KEPT_BYTES / rowBytes) });
  }

  async row(server, step) {
    const known = this.isConstant && [...this.#rows.values()].find(({ state }) => state === VALUE);
    if (known) return known;
    // A load for later steps may be cancelled, and this one is wanted all the same.
    await this.#coming.get(step)?.catch(() => {});
    if (this.#rows.has(step)) return this.#rows.get(step);
    let start = step;
    while (start % this.block && start > this.episode.first && !this.#has(start - 1)) start--;
    return (await this.#fetch(server, start, this.block))[step - start];
  }

  /** Begins to fetch the next `count` rows that it lacks, if those are near. */
  prefetch(server, step, count) {
    if (this.isConstant) return;
    count = Math.max(1, Math.floor(Math.min(count, this.kept / 4, MOST_AHEAD)));
    const stop = Math.min(this.episode.stop, step + count + 1);
    while (step < stop && this.#has(step)) step++;
    // An error will show when the row itself is wanted.
    if (step < stop) this.#fetch(server, step, Math.max(count, this.block)).catch(() => {});
  }

  /** Forgets all rows, also those on their way. */
  clear() {
    [this.#rows, this.#coming] = [new Map(), new Map()];
  }

  #has(step) {
    return this.#rows.has(step) || this.#coming.has(step);
  }

  #fetch(server, start, most) {
    const [rows, coming] = [this.#rows, this.#coming];
    const length = Math.max(1, Math.min(most, this.episode.stop - start));
    const steps = Array.from({ length }, (_, at) => start + at);
    const keep = (found) => {
      steps.forEach((step, at) => rows.set(step, found[at]));
      for (const old of rows.keys()) if (rows.size > this.kept) rows.delete(old);
      return found;
    };
    const loading = this.load(server, this.episode.stretch(start, length))
      .then(keep)
      .finally(() => steps.forEach((step) => coming.delete(step)));
    steps.forEach((step) => coming.set(step, loading));
    return loading;
  }
}
