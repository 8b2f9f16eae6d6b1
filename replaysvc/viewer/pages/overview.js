// One dataset: its live figures, scores, lengths, problems, learners and schema.

import { liveStats, notices, Rates } from "../charts/live_stats.js";
import { lengthPlot, profilePane, scorePlot } from "../charts/score_charts.js";
import { link } from "../lib/address.js";
import { card, fill, h, refill } from "../lib/dom.js";
import { isRagged, isText, rowBytes } from "../lib/fields.js";
import { bytes, count, moment, plural, shapeOf } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { datasetPath } from "../lib/server.js";
import { learnersCard } from "./learners.js";
import { problemsCard } from "./problems.js";
import { welcome } from "./welcome.js";

function schemaRow([name, field]) {
  // Whatever else a field has is shown too, also if it is newer than this page.
  const { dtype, shape: _, role, ...others } = field;
  const attributes = Object.entries(others)
    .filter(([, value]) => value !== null && value !== false)
    .map(([key, value]) => h("span.badge", null, value === true ? key : `${key}: ${value}`));
  return h(
    "tr",
    null,
    h("th.code", { scope: "row" }, name),
    h("td", null, role),
    h("td.code", null, dtype),
    h("td.code", null, shapeOf(field)),
    h("td.number", null, isText(field) || isRagged(field) ? "any" : bytes(rowBytes(field))),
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

function snapshotsPane(view) {
  const entry = (snapshot) =>
    h(
      "div.row",
      null,
      h("a.code", { href: link([`${view.name}@${snapshot.name}`]) }, snapshot.name),
      h("span.note", null, `${plural(snapshot.steps, "step")}, ${moment(snapshot.created)}`),
    );
  const pane = new Pane(view, async (_, server) => {
    const { snapshots } = await server.json(`${datasetPath(view.name)}/snapshots`);
    return () =>
      refill(
        pane.content,
        snapshots.length > 0 && card("Snapshots", h("div.stack.tight", null, snapshots.map(entry))),
      );
  });
  return pane.show(view.name).keepFresh(4000).element;
}

export function overviewPage(view) {
  const { name, dataset } = view;
  const { fields } = dataset.info;
  const [figures, alerts, totals] = [h("dl.figures"), h("ul.notices"), h("p.note.caption")];
  const plots = profilePane(
    view,
    () => view.dataset,
    (profile) =>
      h(
        "div.pair",
        null,
        card("Score over time", scorePlot(profile)),
        card("Lengths", lengthPlot(profile, name)),
      ),
  );
  const problems = problemsCard(view);
  const start = welcome("This dataset is empty", name, view.mayWrite);
  fill(
    view.root,
    h("section.card", { "aria-label": "Live figures" }, figures, alerts, totals),
    start,
    plots.element,
    problems,
    learnersCard(view),
    card("Schema", h("div.scroll", null, schemaTable(fields))),
    dataset.about !== "" && card("About", h("pre.about", { tabindex: 0 }, dataset.about)),
    snapshotsPane(view),
  );

  const rates = new Rates();
  view.watch((status) => {
    const [activity] = status.datasets;
    const found = notices(activity, status);
    refill(figures, liveStats(activity, rates.update(status, activity)));
    refill(alerts, found.length ? found : h("li", null, "Nobody is waiting."));
    refill(totals, lifetime(activity.info));
    // The snippets' fields would not fit a schema that has been declared.
    start.hidden =
      activity.info.episodes > 0 || Object.keys(fields).some((key) => key !== "is_first");
    plots.element.hidden = !start.hidden;
    problems.hidden = !activity.info.episodes;
  });
}
