// The filters and the order of the table of episodes: in its address, for the server, and in words.

import { list, moment } from "./format.js";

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
const isTrue = (text) => /^(true|1)$/i.test(text);
const MOST_NAMED = 5;
// The server joins the values of which any will do with line breaks.
const tagInWords = (tag) => tag.split("\n").map(quoted).join(" or ");

/** From JSON, or from names with commas between them. Text with none in it stands for itself. */
function names(text) {
  let found = text.split(",").map((name) => name.trim());
  try {
    if (text.startsWith("[")) found = JSON.parse(text).map(String);
  } catch {
    // Then the bracket is part of a name.
  }
  return found.some(Boolean) ? found.filter(Boolean) : [text];
}

// Each goes on from "The episodes that".
const WORDS = {
  text: (text) => `have ${quoted(text)} in their id`,
  tag: (tags) => `have the ${tags.length > 1 ? "tags" : "tag"} ${list(tags.map(tagInWords))}`,
  min_score: (score) => `score at least ${score}`,
  max_score: (score) => `score at most ${score}`,
  min_steps: (steps) => `have at least ${steps} steps`,
  max_steps: (steps) => `have at most ${steps} steps`,
  running: (running) => (isTrue(running) ? "are running" : "have ended"),
  problem: (kind) => `have ${PROBLEMS[kind]}`,
  episodes: (text, ids = names(text)) =>
    `are among ${ids.length > MOST_NAMED ? `the ${ids.length} named` : list(ids.map(quoted))}`,
  where: (text) => `have a step with ${list(names(text).map(rowCondition))}`,
  balance: (key) => `have a value for the tag ${quoted(key)}`,
  split: (split) => `are in the ${split === "valid" ? "validation" : "training"} split`,
  since: (time) => `started at ${moment(time)} or later`,
  until: (time) => `started at ${moment(time)} or earlier`,
};
const rowCondition = (name) =>
  name.startsWith("sample/set/") ? `a value for ${quoted(name.slice(11))}` : `${quoted(name)} true`;

/** The table's own name for each filter that a view in Python calls otherwise. */
function fromView({ tags, ended, min_length: low, max_length: high }) {
  const steps = (rows) => (Number.isFinite(parseFloat(rows)) ? rows - 1 : rows);
  const running = isTrue(ended) ? "false" : null;
  return { tag: tags, running, min_steps: steps(low), max_steps: steps(high) };
}

/** Those of an address's options that say which episodes are listed, and in what order. */
export function listOptions(address) {
  const options = { ...fromView(address), ...address };
  const given = (key) => String(options[key] ?? "").trim();
  const keys = [...Object.keys(WORDS), "valid_fraction", "sort", "order"].filter(given);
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
  const { min_steps: low, max_steps: high, tag, episodes, where, ...rest } = listOptions(options);
  const rows = (steps, round) => (Number.isFinite(Number(steps)) ? round(steps) + 1 : steps);
  return {
    ...rest,
    typed: tag,
    id: episodes && names(episodes),
    where: where && names(where),
    min_length: rows(low, Math.ceil),
    max_length: rows(high, Math.floor),
  };
}
