// One field of one episode, loaded in blocks of rows so that its length does not matter.

import { elements, rowBytes } from "../lib/fields.js";

const BLOCK_BYTES = 1 << 20;
const MAX_BLOCK_ROWS = 1024;
const KEPT_BYTES = 64 << 20;

export class Track {
  // From a block's number to its `first` row and its `rows`, least recently wanted first.
  #blocks = new Map();
  #queue = Promise.resolve();

  /** `episode` has the `path`, and the `first` and `stop` of the rows held, which may both rise. */
  constructor(server, episode, name, field) {
    Object.assign(this, { server, episode, name, field, onLoad: () => {} });
    this.blockRows = Math.max(
      1,
      Math.min(MAX_BLOCK_ROWS, Math.floor(BLOCK_BYTES / rowBytes(field))),
    );
  }

  /** The values of row `step`, or undefined if they are not loaded. */
  row(step) {
    const block = this.#blocks.get(Math.floor(step / this.blockRows));
    return block?.rows[step - block.first];
  }

  /** Loads what is missing of the rows from `start` up to `stop`, after any earlier such call. */
  load(start, stop) {
    const loading = this.#queue.then(() => this.#load(start, stop));
    this.#queue = loading.catch(() => {});
    return loading;
  }

  async #load(start, stop) {
    const size = this.blockRows;
    const first = Math.floor(Math.max(start, this.episode.first) / size);
    let number = first;
    for (; number * size < Math.min(stop, this.episode.stop); number++) {
      const block = this.#blocks.get(number) ?? { first: number * size, rows: [] };
      await this.#extend(block, Math.min((number + 1) * size, this.episode.stop));
      this.#blocks.delete(number);
      this.#blocks.set(number, block);
    }
    const kept = Math.max(number - first + 2, KEPT_BYTES / (size * rowBytes(this.field)));
    for (const old of this.#blocks.keys()) if (this.#blocks.size > kept) this.#blocks.delete(old);
  }

  async #extend(block, stop) {
    const start = block.first + block.rows.length;
    if (start >= stop) return;
    const read = (from) =>
      this.server.tensors(`${this.episode.path}/rows`, {
        query: { fields: this.name, start: from, stop },
      });
    // With no start the server gives what it still holds, however fast the budget trims it.
    const reply = await read(start <= this.episode.first ? null : start).catch((error) => {
      if (error.details?.first_row === undefined) throw error;
      return read(null);
    });
    const [values, width] = [reply.get(this.name), elements(this.field)];
    const length = values.length / width;
    if (stop - length !== start) Object.assign(block, { first: stop - length, rows: [] });
    for (let at = 0; at < values.length; at += width)
      block.rows.push(values.subarray(at, at + width));
    this.onLoad(values);
  }
}
