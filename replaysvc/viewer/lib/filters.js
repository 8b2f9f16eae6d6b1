// The filters and the order of the table of episodes: in its address, for the server, and in words.

import { list } from "./format.js";

export const PROBLEMS = {
  any: "any problem",
  nan: "NaN or infinity",
  black: "a black camera",
  frozen: "a frozen camera",
  constant: "an action or state that never changes",
  outlier: "a value far outside the rest",
  length: "a length far outside the rest",
};

const quoted = (text) => `“${text}”`;
// Each goes on from "The episodes that".
const WORDS = {
  text: (text) => `have ${quoted(text)} in their id`,
  tag: (tags) => `have the ${tags.length > 1 ? "tags" : "tag"} ${list(tags.map(quoted))}`,
  min_score: (score) => `score at least ${score}`,
  max_score: (score) => `score at most ${score}`,
  min_steps: (steps) => `have at least ${steps} steps`,
  max_steps: (steps) => `have at most ${steps} steps`,
  running: (running) => (/^(true|1)$/i.test(running) ? "are running" : "have ended"),
  problem: (kind) => `have ${PROBLEMS[kind]}`,
};

/** Those of an address's options that say which episodes are listed, and in what order. */
export function listOptions(options) {
  const given = (key) => String(options[key] ?? "").trim();
  const keys = [...Object.keys(WORDS), "sort", "order"].filter(given);
  return Object.fromEntries(keys.map((key) => [key, key === "tag" ? options.tag : given(key)]));
}

export const isFiltered = (options) => Object.keys(listOptions(options)).some((key) => WORDS[key]);

/** `tag` has the tags as the server has read them. */
export function filtersInWords(options, tag) {
  const given = Object.entries(listOptions(options)).filter(([key]) => WORDS[key]);
  return list(given.map(([key, value]) => WORDS[key](key === "tag" ? tag : value)));
}

/** The server counts rows, and the table steps. It refuses what is no number. */
export function serverFilters(options) {
  const { min_steps: low, max_steps: high, tag: typed, ...rest } = listOptions(options);
  const rows = (steps, round) => (Number.isFinite(Number(steps)) ? round(steps) + 1 : steps);
  return { ...rest, typed, min_length: rows(low, Math.ceil), max_length: rows(high, Math.floor) };
}
