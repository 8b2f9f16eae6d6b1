// Shows the page that the URL names, and makes it anew when what it was made for has changed.

import { current, link, onNavigation } from "./lib/address.js";
import { fill, h } from "./lib/dom.js";
import { listOptions } from "./lib/filters.js";
import { setUpTheme } from "./lib/theme.js";
import { adoptToken, askForToken, forgetToken, token } from "./lib/token.js";
import { View } from "./lib/view.js";
import { Watcher } from "./lib/watcher.js";
import { batchPage } from "./pages/batch.js";
import { review } from "./pages/curation.js";
import { episodePage } from "./pages/episode.js";
import { episodesPage } from "./pages/episodes.js";
import { overviewPage } from "./pages/overview.js";
import { storePage } from "./pages/store.js";

const TABS = new Map([
  ["", { title: "Overview", page: overviewPage }],
  ["episodes", { title: "Episodes", page: episodesPage }],
  ["batch", { title: "Batch", page: batchPage }],
]);
const [main, trail, forget, access] = ["page", "trail", "forget", "access"].map((id) =>
  document.getElementById(id),
);
let [watcher, view] = [null, null];

const say = (text) => h("p.card.nothing", null, text);

/** From an episode, the way back to the table leads to the list that it was opened from. */
function linkTo(parts) {
  const { parts: here, options } = current();
  return link(parts, parts[1] === "episodes" && here.length > 2 ? listOptions(options) : {});
}

function heading(name, chosen, { snapshot_of: source }) {
  const tab = ([key, { title }]) =>
    h(
      "a",
      { href: linkTo(key ? [name, key] : [name]), "aria-current": key === chosen && "page" },
      title,
    );
  return h(
    "div.heading",
    null,
    h("h1", null, name),
    h("nav.tabs", { "aria-label": "Dataset" }, [...TABS].map(tab)),
    source && h("span.note", null, "A snapshot of ", h("a", { href: link([source]) }, source)),
  );
}

/** `known` is the identity of the dataset that this address showed first, if any. */
function build([name, tab = "", id], known) {
  const { dataset, status, root } = view;
  if (name === undefined) return storePage(view);
  if (!dataset) {
    return fill(root, say(known ? "This dataset has been deleted." : "There is no such dataset."));
  }
  if (known && known !== dataset.identity) {
    const text = "The dataset was deleted and made again. This is the new one.";
    root.before(h("ul.notices.lead", null, h("li.waiting", null, text)));
  }
  if (!TABS.has(tab)) tab = "";
  if (tab === "episodes" && status.episode) return episodePage(view);
  root.before(heading(name, tab, dataset));
  if (tab !== "episodes" || id === undefined) return TABS.get(tab).page(view);
  const text = status.erased ? "This episode has been erased." : "There is no such episode.";
  fill(root, review(view, id, null), say(text));
}

/** All that a page takes for granted. */
function premises({ datasets: [dataset], episode, erased, may_write: mayWrite }, name) {
  if (name === undefined || !dataset) return String(mayWrite);
  const { identity, info, about_digest: about, prioritized } = dataset;
  const fixed = [identity, info.fields, about, prioritized, mayWrite, episode?.origin, erased];
  return JSON.stringify(fixed);
}

function close() {
  watcher?.close();
  view?.close();
}

function signIn() {
  close();
  forget.hidden = true;
  askForToken(main, show);
}

function show() {
  adoptToken();
  close();
  const { parts } = current();
  const [name, tab, id] = parts;
  let [built, known] = [null, null];
  const kept = {};
  view = null;
  const query = { dataset: name, episode: tab === "episodes" ? id : null };
  watcher = new Watcher(query, signIn, (status) => {
    if (premises(status, name) === built) return view.update(status);
    built = premises(status, name);
    view?.close();
    view = new View(watcher, status, name, kept);
    access.hidden = view.mayWrite;
    fill(main, view.root);
    build(parts, known);
    known ??= view.dataset?.identity;
  });
  forget.hidden = !token();
  document.title = [id, name, "replaysvc"].filter(Boolean).join(" · ");
  const crumb = (part, index) => h("a", { href: linkTo(parts.slice(0, index + 1)) }, part);
  fill(trail, parts.slice(0, 2).map(crumb));
  fill(main, h("p.nothing.delayed", null, "Loading…"));
  main.focus({ preventScroll: true });
}

forget.addEventListener("click", () => {
  forgetToken();
  location.reload();
});
setUpTheme(document.getElementById("theme"));
onNavigation(main, show);
