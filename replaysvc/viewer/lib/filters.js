// The filters and the order of the table of episodes, as its address and the server spell them.

export const FILTERS = [
  "text",
  "tag",
  "min_score",
  "max_score",
  "min_steps",
  "max_steps",
  "running",
];

/** Those of an address's options that say which episodes are listed, and in what order. */
export function listOptions(options) {
  const given = [...FILTERS, "sort", "order"].filter((key) => options[key]);
  return Object.fromEntries(given.map((key) => [key, options[key]]));
}

/** The server counts rows, and the table steps. It refuses what is no number. */
export function serverFilters(options) {
  const { min_steps: low, max_steps: high, ...rest } = listOptions(options);
  const rows = (steps, round) => (Number.isFinite(Number(steps)) ? round(steps) + 1 : steps);
  return { ...rest, min_length: rows(low, Math.ceil), max_length: rows(high, Math.floor) };
}
