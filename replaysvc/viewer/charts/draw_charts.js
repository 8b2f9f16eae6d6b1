// How old and how prioritized the rows are that learners have drawn, against those that are held.

import { fill, h, percent } from "../lib/dom.js";
import { brief, number, period, plural } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { viewerPath } from "../lib/server.js";
import { plot, verticalScale } from "./plot.js";

const KINDS = ["held", "drawn"];

function histogram(title, { edges, ...kinds }) {
  const bins = edges.length - 1;
  const scale = verticalScale(
    0,
    100 * Math.max(...KINDS.flatMap((kind) => kinds[kind].shares)),
    4,
    1,
  );
  const column = (edge, bin) => {
    const shares = KINDS.map((kind) => 100 * kinds[kind].shares[bin]);
    const bars = KINDS.map(
      (kind, at) =>
        shares[at] > 0 &&
        h(`div.bar.${kind}`, { style: { height: percent(1 - scale.at(shares[at])) } }),
    );
    const told = KINDS.map((kind, at) => `${number(shares[at], 3)}% of the ${kind}`).join(", ");
    const style = { left: percent(bin / bins), width: percent(1 / bins) };
    return h(
      "div.column",
      { style, title: `${number(edge)} to ${number(edges[bin + 1])}: ${told}` },
      bars,
    );
  };
  const across = edges.flatMap((edge, at) =>
    at % 5 ? [] : [[bins > 1 ? at / bins : 0.5, brief(Number(edge.toPrecision(3)))]],
  );
  const down = scale.labels.map(([share, text]) => [share, `${text}%`]);
  const key = (kind) =>
    h(`span.key.${kind}`, null, `${kind}, median ${number(kinds[kind].median)}`);
  return h(
    "figure",
    null,
    h("figcaption.row", null, h("h3", null, title), KINDS.map(key)),
    plot(title, { across, down }, edges.slice(0, -1).map(column)),
  );
}

export function drawsPane(view) {
  const load = async (_, server) => {
    const { ages, priorities, sequences, since, until } = await server.json(
      viewerPath(view.name, "draws"),
    );
    if (!ages) return () => fill(pane.content);
    const plots = [
      histogram("Age, in rows written since", ages),
      view.dataset.prioritized && histogram("Priority", priorities),
    ];
    const caption = `The starts of ${plural(sequences, "sequence")} as they were when drawn, ${period(since, until)}, against the rows held now.`;
    return () =>
      fill(pane.content, h("div.pair.even", null, plots), h("p.note.caption", null, caption));
  };
  const pane = new Pane(view, load, { lazy: true });
  return pane.show(view.name).keepFresh(2000);
}
