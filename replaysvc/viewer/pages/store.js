// Every dataset of the store, at a glance.

import { link } from "../lib/address.js";
import { fill, h, refill } from "../lib/dom.js";
import { profileWatcher, scorePlot } from "../charts/score_charts.js";
import { damageNotice, notices, Rates, liveStats, waitNotice } from "../charts/live_stats.js";
import { welcome } from "./welcome.js";

function datasetCard(view, name) {
  const [figures, alerts, score] = [h("dl.figures"), h("ul.notices"), h("div.glance")];
  const rates = new Rates();
  const shortcut = (tab, text) => h("a", { href: link([name, tab]) }, text);
  const heading = h(
    "div.spread",
    null,
    h("h2.name", null, h("a", { href: link([name]) }, name)),
    h("div.row", null, shortcut("episodes", "Episodes"), shortcut("batch", "Batch")),
  );
  return {
    element: h("section.card.dataset", { "aria-label": name }, heading, figures, score, alerts),
    watch: profileWatcher(view, (profile) =>
      fill(score, h("h3", null, "Score"), scorePlot(profile)),
    ),
    update(activity, status) {
      refill(figures, liveStats(activity.info, rates.update(status.clock, activity)));
      refill(alerts, notices(activity, status.waits));
    },
  };
}

export function storePage(view) {
  const [list, strays] = [h("div.stack"), h("ul.notices")];
  let [cards, listed] = [new Map(), null];
  fill(view.root, h("h1", null, "Datasets"), strays, list);

  view.poll(1000, async () => {
    const status = await view.status();
    const names = status.datasets.map(({ info }) => info.name);
    if (names.join("/") !== listed) {
      listed = names.join("/");
      cards = new Map(names.map((name) => [name, cards.get(name) ?? datasetCard(view, name)]));
      const elements = [...cards.values()].map((card) => card.element);
      fill(list, names.length ? elements : welcome("This store is empty", "example"));
    }
    // A learner with a mistyped name waits for a dataset that has no card.
    const lost = status.waits.filter((wait) => !cards.has(wait.dataset));
    refill(strays, lost.map(waitNotice), status.broken.map(damageNotice));
    for (const activity of status.datasets) cards.get(activity.info.name).update(activity, status);
    for (const { info } of status.datasets) await cards.get(info.name).watch(info);
  });
}
