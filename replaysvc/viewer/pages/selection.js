// Tagging or deleting all the episodes that the table lists.

import { ask, confirmErasure, h } from "../lib/dom.js";
import { filtersInWords, serverFilters } from "../lib/filters.js";
import { plural } from "../lib/format.js";
import { viewerPath } from "../lib/server.js";
import { tagInput } from "./curation.js";

/** Counts the episodes that match now. The `query` reaches those, and no others. */
async function counted(view, options) {
  const { typed, ...filters } = serverFilters(options);
  const query = { ...filters, typed, limit: 1 };
  const { counted } = await view.server.json(viewerPath(view.name, "episodes"), { query });
  const left = " The others have changed or gone since the count.";
  return {
    matches: counted.matches,
    many: plural(counted.matches, "episode"),
    which: `the episodes that ${filtersInWords(options, counted.tag)}`,
    query: { ...filters, ...counted },
    outcome: (done) => `${plural(done, "episode")}.${done < counted.matches ? left : ""}`,
  };
}

const NONE = "No episode matches any more.";

// Each of these asks first, and gives what it has done in words.

export async function eraseAll(view, options) {
  const { matches, many, which, query, outcome } = await counted(view, options);
  if (!matches) return NONE;
  const text = `These are ${which}. They will be erased for good.`;
  if (!(await confirmErasure(view.root, `Delete ${many}?`, `Erase ${many}`, text))) return "";
  const path = viewerPath(view.name, "episodes");
  return `Erased ${outcome((await view.server.json(path, { method: "DELETE", query })).erased)}`;
}

export async function tagAll(view, options) {
  const { matches, many, which, query, outcome } = await counted(view, options);
  if (!matches) return NONE;
  const [input, yes] = [tagInput("The tag to add"), h("button.primary", null, `Tag ${many}`)];
  const text = h("p", null, `These are ${which}.`);
  if (!(await ask(view.root, `Tag ${many}?`, ["Cancel", yes], text, input))) return "";
  const request = { method: "POST", query, body: { add: [input.value.trim()] } };
  return `Tagged ${outcome((await view.server.json(viewerPath(view.name, "tags"), request)).tagged)}`;
}
