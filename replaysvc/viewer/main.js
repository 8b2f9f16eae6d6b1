// Shows the page that the URL names.

import { current, link } from "./lib/address.js";
import { batchPage } from "./pages/batch.js";
import { fill, h } from "./lib/dom.js";
import { episodePage } from "./pages/episode.js";
import { episodesPage } from "./pages/episodes.js";
import { overviewPage } from "./pages/overview.js";
import { storePage } from "./pages/store.js";
import { setUpTheme } from "./lib/theme.js";
import { adoptToken, askForToken, forgetToken, token } from "./lib/token.js";
import { View } from "./lib/view.js";

const TABS = new Map([
  ["", { title: "Overview", page: overviewPage }],
  ["episodes", { title: "Episodes", page: episodesPage }],
  ["batch", { title: "Batch", page: batchPage }],
]);
const [main, trail, forget] = ["page", "trail", "forget"].map((id) => document.getElementById(id));
let shown = null;

function tabs(name, chosen) {
  const tab = ([key, { title }]) =>
    h(
      "a",
      { href: link(key ? [name, key] : [name]), "aria-current": key === chosen && "page" },
      title,
    );
  const links = h("nav.tabs", { "aria-label": "Dataset" }, [...TABS].map(tab));
  return h("div.heading", null, h("h1", null, name), links);
}

async function open(view, [name, tab = "", id]) {
  const { may_write: mayWrite, datasets } = await view.status(name);
  if (name === undefined) return storePage(view);
  if (!TABS.has(tab)) tab = "";
  const [{ info }] = datasets;
  if (tab === "episodes" && id !== undefined) return episodePage(view, info, id, mayWrite);
  view.root.before(tabs(name, tab));
  return TABS.get(tab).page(view, info);
}

function show() {
  adoptToken();
  shown?.close();
  const { parts, options } = current();
  const view = new View(h("div.stack"), options, () => {
    view.close();
    forget.hidden = true;
    askForToken(main, show);
  });
  shown = view;
  forget.hidden = !token();
  document.title = [parts[2], parts[0], "replaysvc"].filter(Boolean).join(" · ");
  const crumb = (part, index) => h("a", { href: link(parts.slice(0, index + 1)) }, part);
  fill(trail, parts.slice(0, 2).map(crumb));
  fill(main, view.root);
  main.focus({ preventScroll: true });
  // Until the server is back, or the dataset exists.
  view.poll(2000, async () => {
    await open(view, parts);
    return false;
  });
}

forget.addEventListener("click", () => {
  forgetToken();
  location.reload();
});
addEventListener("hashchange", show);
setUpTheme(document.getElementById("theme"));
show();
