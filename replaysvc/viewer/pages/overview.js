// One dataset: its live figures, scores, lengths and schema.

import { link } from "../lib/address.js";
import { card, fill, h, refill } from "../lib/dom.js";
import { rowBytes } from "../lib/fields.js";
import { bytes, count, moment, plural } from "../lib/format.js";
import { lengthPlot, profileWatcher, scorePlot } from "../charts/score_charts.js";
import { datasetPath } from "../lib/server.js";
import { notices, Rates, liveStats } from "../charts/live_stats.js";
import { welcome } from "./welcome.js";

function schemaRow([name, field]) {
  // Whatever else a field has is shown too, also if it is newer than this page.
  const { dtype, shape, role, ...others } = field;
  const attributes = Object.entries(others)
    .filter(([, value]) => value !== null && value !== false)
    .map(([key, value]) =>
      h("span.badge", null, value === true ? key : `${key}: ${JSON.stringify(value)}`),
    );
  return h(
    "tr",
    null,
    h("th.code", { scope: "row" }, name),
    h("td", null, role),
    h("td.code", null, dtype),
    h("td.code", null, `[${shape.join(", ")}]`),
    h("td.number", null, bytes(rowBytes(field))),
    h("td", null, h("div.badges", null, attributes)),
  );
}

function schemaTable(fields) {
  if (!Object.keys(fields).length) return h("p.nothing", null, "The first rows will set it.");
  const heads = ["Field", "Role", "Type", "Shape", "Size of a row", "Attributes"];
  const head = (text) => h(text.startsWith("Size") ? "th.number" : "th", { scope: "col" }, text);
  return h(
    "table",
    null,
    h("thead", null, h("tr", null, heads.map(head))),
    h("tbody", null, Object.entries(fields).map(schemaRow)),
  );
}

function lifetime(info) {
  return (
    `${plural(info.total_steps, "step")} in ${plural(info.total_episodes, "episode")} have been ` +
    `written in all. The ${count(info.rows)} rows held take ${bytes(info.raw_bytes)} decoded.`
  );
}

function snapshotsCard(view, name) {
  const list = h("div.stack.tight");
  const element = card("Snapshots", list);
  const entry = (snapshot) =>
    h(
      "div.row",
      null,
      h("a.code", { href: link([`${name}@${snapshot.name}`]) }, snapshot.name),
      h("span.note", null, `${plural(snapshot.steps, "step")}, ${moment(snapshot.created)}`),
    );
  element.hidden = true;
  view.poll(5000, async () => {
    const { snapshots } = await view.server.json(`${datasetPath(name)}/snapshots`);
    element.hidden = !snapshots.length;
    refill(list, snapshots.map(entry));
  });
  return element;
}

export function overviewPage(view, { name }) {
  const [figures, alerts, totals] = [h("dl.figures"), h("ul.notices"), h("p.note.caption")];
  const [score, lengths, schema] = [h("div"), h("div"), h("div.scroll")];
  const plots = h("div.pair", null, card("Score over time", score), card("Lengths", lengths));
  const start = welcome("This dataset is empty", name);
  start.hidden = true;
  const live = h("section.card", { "aria-label": "Live figures" }, figures, alerts, totals);
  fill(view.root, live, start, plots, card("Schema", schema), snapshotsCard(view, name));

  const rates = new Rates();
  const watch = profileWatcher(view, (profile) => {
    fill(score, scorePlot(profile));
    fill(lengths, lengthPlot(profile, name));
  });
  view.poll(1000, async () => {
    const status = await view.status(name);
    const [activity] = status.datasets;
    const { info } = activity;
    const found = notices(activity, status.waits);
    refill(figures, liveStats(info, rates.update(status.clock, activity)));
    refill(alerts, found.length ? found : h("li", null, "Nobody is waiting."));
    refill(totals, lifetime(info));
    refill(schema, schemaTable(info.fields));
    // The snippets' fields would not fit a schema that has been declared.
    start.hidden = info.episodes > 0 || Object.keys(info.fields).some((key) => key !== "is_first");
    plots.hidden = !start.hidden;
    await watch(info);
  });
}
