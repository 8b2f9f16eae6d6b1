// A dataset's live figures, and who waits for it.

import { h, percent } from "../lib/dom.js";
import { bytes, count, duration, number, plural } from "../lib/format.js";
import { reasonInWords } from "../lib/reasons.js";

const RATE_SECONDS = 10;

/** Steps written and rows sampled in a second, from one dataset's successive statuses. */
export class Rates {
  #seen = [];

  /** Null until there are two statuses to compare, and while the server is silent. */
  update({ clock, old: silent }, { info, rows_sampled: sampled }) {
    const now = { clock, written: info.total_steps, sampled };
    // A counter falls when the server restarts or the dataset is made anew.
    const comparable = (old) =>
      old.clock < clock && old.written <= now.written && old.sampled <= sampled;
    if (silent || !this.#seen.every(comparable)) this.#seen = [];
    this.#seen.push(now);
    while (this.#seen.length > 2 && clock - this.#seen[0].clock > RATE_SECONDS) this.#seen.shift();
    const [old] = this.#seen;
    const rate = (key) => (now[key] - old[key]) / (clock - old.clock);
    return old === now ? null : { written: rate("written"), sampled: rate("sampled") };
  }
}

function figure(name, value, note, ...more) {
  return h(
    "div.figure",
    null,
    h("dt", null, name),
    h("dd.value", null, value),
    h("dd.note", null, note, more),
  );
}

function meter(name, held, budget) {
  const attributes = {
    role: "meter",
    "aria-label": name,
    "aria-valuenow": held,
    "aria-valuemax": budget,
  };
  return h(
    "div.meter",
    attributes,
    held > 0 && h("div", { style: { width: percent(Math.min(1, held / budget)) } }),
  );
}

function ratio({ info: { limiter }, room }, rates) {
  const now = rates?.written ? number(rates.sampled / rates.written, 3) : "–";
  if (!limiter) return figure("Replay ratio", now, "no limiter");
  const { sampled_rows: rows, written_steps: steps } = limiter;
  const overall = steps ? `, ${number(rows / steps, 3)} so far` : "";
  const behind =
    room === 0 ? `; learners are ${plural(Math.round(limiter.lead), "row")} behind` : "";
  return figure("Replay ratio", now, `limit ${number(limiter.ratio)}${overall}${behind}`);
}

export function liveStats(activity, rates) {
  const { info } = activity;
  const { steps, max_steps: maxSteps, stored_bytes: stored, max_bytes: maxBytes } = info;
  const saving = stored ? `${number(info.raw_bytes / stored, 2)}× compression` : "nothing yet";
  const rate = (key) => (rates ? number(rates[key], 3) : "…");
  return [
    maxSteps
      ? figure(
          "Steps",
          count(steps),
          `of ${count(maxSteps)}`,
          meter("Step budget", steps, maxSteps),
        )
      : figure("Steps", count(steps), "no limit"),
    figure("Episodes", count(info.episodes), `${count(info.running_episodes)} running`),
    maxBytes
      ? figure(
          "Stored",
          bytes(stored),
          `of ${bytes(maxBytes)}, ${saving}`,
          meter("Byte budget", stored, maxBytes),
        )
      : figure("Stored", bytes(stored), saving),
    figure("Writing", rate("written"), "steps a second"),
    figure("Sampling", rate("sampled"), "rows a second"),
    ratio(activity, rates),
  ];
}

function notice(kind, who, why) {
  return h(`li.${kind}`, null, h("strong", null, who), " ", why);
}

export function waitNotice({ kind, requests, host, labels, seconds, reason }) {
  const who = `${plural(requests, kind)} from ${host}${labels.length ? ` (${labels.join(", ")})` : ""}`;
  return notice(
    "waiting",
    `${who} ${requests === 1 ? "has" : "have"} waited ${duration(seconds)}:`,
    reasonInWords(reason),
  );
}

export const damageNotice = (text) => notice("damaged", "Damaged:", text);

/** List items for what holds this dataset's clients up, and for its damage. */
export function notices({ info }, { waits, old }) {
  if (old)
    return [notice("waiting", `These figures are from ${old}.`, "Who waits now is not known.")];
  return [
    ...waits.filter((wait) => wait.dataset === info.name).map(waitNotice),
    ...info.damage.map(({ file, problem }) => damageNotice(`${file}: ${problem}`)),
  ];
}
