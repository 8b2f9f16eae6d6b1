// One episode: what it is, and its pictures and charts under one playhead.

import { link, rememberSoon, whole } from "../lib/address.js";
import { fill, h, refill } from "../lib/dom.js";
import { fieldsOf } from "../lib/fields.js";
import { count, moment, number, plural } from "../lib/format.js";
import { keyHelp } from "../lib/keys.js";
import { Pane } from "../lib/pane.js";
import { loadValues } from "../lib/rows.js";
import { Playhead } from "../player/playhead.js";
import { Span } from "../player/span.js";
import { Stage } from "../player/stage.js";
import { score, stateBadges } from "./badges.js";
import { deleteButton, review } from "./curation.js";
import { downloads } from "./downloads.js";
import { problemsOfEpisode } from "./problems.js";

const [FOLLOWING_PAUSE, PAUSE] = [150, 1000];
const KEYS = [
  ["Space", "play"],
  ["← →", "step"],
  ["Home End", "jump"],
  ["G", "go to a step"],
  ["N R", "next NaN, next reward"],
  ["Shift", "by ten, or backward"],
  ["+ −", "zoom"],
  ["J K", "next episode, previous"],
];
const MARKING_KEYS = [
  ["S F", "mark success, failure"],
  ["U", "undo a mark"],
];

function facts(name, summary) {
  const fact = (title, value) => h("span", null, h("span.note", null, title), " ", value);
  const other = (title, id) =>
    id && fact(title, h("a.code", { href: link([name, "episodes", id]) }, id));
  return [
    h("span.badges", null, stateBadges(summary)),
    h("strong", null, plural(summary.steps, "step")),
    summary.first_row > 0 && fact("from step", count(summary.first_row)),
    fact("score", h("strong", null, score(summary))),
    fact("started", moment(summary.started)),
    Object.entries(summary.logs)
      .filter(([, sum]) => sum !== 0)
      .map(([log, sum]) => fact(log, number(sum, 6))),
    other("follows", summary.follows),
    other("followed by", summary.followed_by),
  ];
}

/** A pane that has a badge if the episode ended in a terminal state. */
function terminalPane(view, episode) {
  const fields = fieldsOf(view).filter(({ name }) => name === "is_terminal");
  const pane = new Pane(view, async (rows, server) => {
    const [row] = await loadValues(server, view.name, fields, rows);
    return () =>
      fill(
        pane.content,
        Boolean(row.get("is_terminal").values[0]) && h("span.badge", null, "terminal"),
      );
  });
  pane.content.classList.add("badges");
  view.watch(
    () => fields.length && !episode.running && pane.show(episode.stretch(episode.stop - 1, 1)),
  );
  return pane.element;
}

export function episodePage(view) {
  const { id, origin } = view.status.episode;
  const episode = {
    id,
    origin,
    stretch: (start, rows) => `${BigInt(origin) + BigInt(start)}:${rows}`,
  };
  const about = h("div.in-row");
  view.watch(({ episode: summary }) => {
    const { first_row: first, rows, running } = summary;
    Object.assign(episode, { first, stop: first + rows, running });
    refill(about, facts(view.name, summary));
  });

  const span = new Span(view, episode, (bounds, quietly) => {
    for (const chart of stage.charts) chart.cover(bounds, quietly);
  });
  const stage = new Stage(view, episode, span.element);
  const given = whole(view.options.step, 0, 2 ** 32, null);
  let inAddress = given;
  // A new field makes the page anew, and may come with the row that ends the episode.
  const before = view.kept.playhead?.episode.origin === origin && view.kept.playhead;
  const start = !before ? given : before.following ? null : before.step;
  const onMove = () => {
    const step = playhead.following ? null : playhead.step;
    stage.show(playhead);
    span.follow(playhead);
    view.watcher.pause = playhead.following ? FOLLOWING_PAUSE : PAUSE;
    if (inAddress !== step) rememberSoon({ step: (inAddress = step) });
  };
  const callbacks = { onMove, isBusy: () => stage.pane.busy, signal: view.signal };
  const playhead = new Playhead(episode, start, view.about.fps, callbacks);
  if (before) playhead.following = before.following;
  view.kept.playhead = playhead;

  const heading = [
    h("h1.code", null, id),
    h("div.row.facts", null, terminalPane(view, episode), about),
  ];
  const { buttons, note } = downloads(view, episode, stage.screens, () => ({
    bounds: span.bounds,
    speed: playhead.speed,
  }));
  fill(
    view.root,
    h(
      "div.spread",
      null,
      h("div.title", null, heading),
      h("div.row.tight", null, buttons, deleteButton(view, id)),
    ),
    note,
    review(view, id, stage.drawn),
    view.options.problem && problemsOfEpisode(view, id, (step) => playhead.seek(step)),
    playhead.element,
    stage.pane.element,
    keyHelp([...KEYS, ...(view.mayWrite ? MARKING_KEYS : [])]),
  );
  view.watch(({ old }) => old || playhead.refresh());
}
