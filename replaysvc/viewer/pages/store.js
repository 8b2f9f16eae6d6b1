// Every dataset of the store, at a glance.

import { damageNotice, liveStats, notices, Rates, waitNotice } from "../charts/live_stats.js";
import { profilePane, scorePlot } from "../charts/score_charts.js";
import { link } from "../lib/address.js";
import { fill, h, refill } from "../lib/dom.js";
import { welcome } from "./welcome.js";

function datasetCard(view, activity) {
  const { name } = activity.info;
  const [figures, alerts] = [h("dl.figures"), h("ul.notices")];
  const [rates, removed] = [new Rates(), new AbortController()];
  const shortcut = (tab, text) => h("a", { href: link([name, tab]) }, text);
  const heading = h(
    "div.spread",
    null,
    h("h2.name", null, h("a", { href: link([name]) }, name)),
    h("div.row", null, shortcut("episodes", "Episodes"), shortcut("batch", "Batch")),
  );
  const scores = profilePane(view, () => activity, scorePlot, removed.signal);
  const glance = h("div.glance", null, h("h3", null, "Score"), scores.element);
  return {
    element: h("section.card.dataset", { "aria-label": name }, heading, figures, glance, alerts),
    remove: () => removed.abort(),
    update(latest, status) {
      activity = latest;
      refill(figures, liveStats(activity, rates.update(status, activity)));
      refill(alerts, notices(activity, status));
    },
  };
}

export function storePage(view) {
  const [list, strays] = [h("div.stack"), h("ul.notices")];
  // By the datasets' identities, so that one which is made again gets a new card.
  let [cards, listed] = [new Map(), null];
  fill(view.root, h("h1", null, "Datasets"), strays, list);

  view.watch((status) => {
    const { datasets, waits, broken, old } = status;
    if (listed !== (listed = datasets.map(({ identity }) => identity).join())) {
      const before = cards;
      cards = new Map(
        datasets.map((own) => [own.identity, before.get(own.identity) ?? datasetCard(view, own)]),
      );
      for (const [identity, card] of before) if (!cards.has(identity)) card.remove();
      const elements = [...cards.values()].map((card) => card.element);
      fill(list, cards.size ? elements : welcome("This store is empty", "example", view.mayWrite));
    }
    // A learner with a mistyped name waits for a dataset that has no card.
    const lost = waits.filter(
      (wait) => !old && !datasets.some(({ info }) => info.name === wait.dataset),
    );
    refill(strays, lost.map(waitNotice), broken.map(damageNotice));
    for (const activity of datasets) cards.get(activity.identity).update(activity, status);
  });
}
