// What looks wrong in a dataset's episodes. The server reads on for as long as a page asks.

import { link } from "../lib/address.js";
import { card, fill, h, refill } from "../lib/dom.js";
import { PROBLEMS } from "../lib/filters.js";
import { count, plural } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { viewerPath } from "../lib/server.js";

const CHECKED =
  "NaN, frozen or black cameras, actions or states that never change, and odd values or lengths";

/** A finding, as a link to its step. `options` are those of the list that it is in. */
export const problemLink = (name, { episode, step, text }, options) =>
  h(
    "a.finding",
    { href: link([name, "episodes", episode], { ...options, step }) },
    `Step ${count(step)}: ${text}`,
  );

function problemsPane(view, query, draw) {
  const load = async (_, server) => {
    const found = await server.json(viewerPath(view.name, "problems"), { query });
    return () => {
      draw(pane.content, found);
      if (found.unread_rows && !document.hidden) pane.refresh();
    };
  };
  const pane = new Pane(view, load, { lazy: true });
  return pane.show(view.name).keepFresh(4000);
}

export function problemsCard(view) {
  const table = (problem, kind, ...text) =>
    h(kind, { href: link([view.name, "episodes"], { problem }) }, text);
  const draw = (content, { episodes, kinds, problems, rows, unread_rows: unread }) => {
    const share = `${Math.max(0, Math.floor(100 - (100 * unread) / rows))}%`;
    const counts = Object.entries(kinds)
      .filter(([, many]) => many)
      .map(([kind, many]) => table(kind, "a.badge.warn", `${count(many)} with ${PROBLEMS[kind]}`));
    const line = (problem) =>
      h(
        "li",
        null,
        h("span.code", null, problem.episode),
        problemLink(view.name, problem, { problem: "any" }),
      );
    refill(
      content,
      h(
        "div.row.tight",
        null,
        episodes > 0 && [table("any", "a", `List ${plural(episodes, "episode")}`), counts],
        unread > 0 && h("span.note", null, `Still looking: ${share} of the rows have been read.`),
        !episodes && !unread && h("span.note", null, `None found. Looked for ${CHECKED}.`),
      ),
      problems.length > 0 && h("ul.findings", null, problems.toReversed().map(line)),
    );
  };
  return card("Problems", problemsPane(view, {}, draw).element);
}

/** Buttons that `seek` the steps of one episode's findings. */
export function problemsOfEpisode(view, episode, seek) {
  let shown = null;
  const button = ({ step, text }) =>
    h("button.bare.finding", { onclick: () => seek(step) }, `Step ${count(step)}: ${text}`);
  const draw = (content, { problems }) => {
    if (shown !== (shown = JSON.stringify(problems))) fill(content, problems.map(button));
  };
  const pane = problemsPane(view, { episode }, draw);
  pane.content.classList.add("row");
  return pane.element;
}
