// One episode: its pictures and charts under one playhead.

import { remember, whole } from "../lib/address.js";
import { Chart } from "../charts/chart.js";
import { fill, h, refill } from "../lib/dom.js";
import { deleteButton, gifButton, npzButton } from "./episode_actions.js";
import { stateBadges, tagLinks } from "./episodes.js";
import { isFlag, rowBytes, splitFields } from "../lib/fields.js";
import { count, moment, number, plural } from "../lib/format.js";
import { Playhead } from "../player/playhead.js";
import { Screen } from "../player/screen.js";
import { datasetPath, episodePath } from "../lib/server.js";
import { Track } from "../player/track.js";

// Charts cover this many rows of a longer episode, which is about one for each pixel.
const SPAN_ROWS = 2000;
const OPEN_CHARTS = 10;
const OPEN_ROW_BYTES = 4096;
// Safari refuses to change the URL more than a few times a second.
const ADDRESS_MILLISECONDS = 350;

/** The rows to chart around `step`. They stay the same for as long as it is among them. */
function spanAround(step, { first, stop }, previous) {
  const stays = previous && previous[0] <= step && step < previous[0] + SPAN_ROWS;
  const start = Math.max(
    first,
    Math.min(stop - SPAN_ROWS, stays ? previous[0] : step - SPAN_ROWS / 2),
  );
  return [start, Math.min(stop, start + SPAN_ROWS)];
}

function facts(name, summary, terminal) {
  const fact = (title, value) => h("span", null, h("span.note", null, title), " ", value);
  return [
    h("span.badges", null, stateBadges(summary), terminal && h("span.badge", null, "terminal")),
    h("strong", null, plural(summary.steps, "step")),
    fact("score", h("strong", null, number(summary.score))),
    fact("started", moment(summary.started)),
    Object.entries(summary.logs)
      .filter(([, sum]) => sum !== 0)
      .map(([log, sum]) => fact(log, number(sum))),
    h("span.badges", null, tagLinks(name, summary.tags)),
  ];
}

function keyHelp() {
  const keys = [
    ["Space", "play"],
    ["← →", "step"],
    ["Shift", "by ten"],
    ["Home End", "jump"],
  ];
  return h(
    "p.note.row",
    null,
    keys.map(([key, does]) => h("span", null, h("kbd", null, key), " ", does)),
  );
}

async function endedInTerminal(view, { fields }, episode) {
  if (episode.running || !Object.hasOwn(fields, "is_terminal")) return false;
  const query = { fields: "is_terminal", start: -1 };
  return Boolean(
    (await view.server.tensors(`${episode.path}/rows`, { query })).get("is_terminal")[0],
  );
}

/** Keeps the step in the URL, a moment after it moves. A followed episode has none. */
function addressKeeper(view, playhead) {
  let timer = null;
  return () => {
    timer ??= setTimeout(() => {
      timer = null;
      if (!view.signal.aborted) remember({ step: playhead().following ? null : playhead().step });
    }, ADDRESS_MILLISECONDS);
  };
}

export async function episodePage(view, info, id, mayWrite) {
  const episode = { id, path: episodePath(info.name, id) };
  const about = h("div.row.facts");
  const update = async () => {
    const summary = await view.server.json(episode.path);
    const { first_row: first, rows, running } = summary;
    Object.assign(episode, { first, stop: first + rows, running });
    refill(about, facts(info.name, summary, await endedInTerminal(view, info, episode)));
  };
  await update();

  const { pictures, series } = splitFields(info.fields);
  const track = ([name, field]) => new Track(view.server, episode, name, field);
  const screens = pictures.map((entry) => new Screen(track(entry)));
  const charts = series.map(([name, field], index) => {
    const open = index < OPEN_CHARTS && !isFlag(name) && rowBytes(field) <= OPEN_ROW_BYTES;
    return new Chart(track([name, field]), open, {
      onOpen: () => move(),
      onSeek: (step) => playhead.seek(step),
    });
  });
  const spanNote = h("p.note");
  let span = null;

  const show = (parts) => parts.forEach((part) => part.show(playhead.step));
  const loadPictures = view.latest(async () => {
    const { step } = playhead;
    await Promise.all(screens.map(({ track }) => track.load(step, step + 1)));
    show(screens);
    if (!playhead.playing) return;
    await Promise.all(screens.map(({ track }) => track.load(step, step + track.blockRows + 1)));
  });
  const loadCharts = view.latest(async () => {
    await Promise.all(charts.map((chart) => chart.cover(span)));
    show(charts);
  });
  const keepAddress = addressKeeper(view, () => playhead);
  const move = () => {
    span = spanAround(playhead.step, episode, playhead.following ? null : span);
    spanNote.hidden = span[1] - span[0] === episode.stop - episode.first;
    spanNote.textContent = `The charts show steps ${count(span[0])} to ${count(span[1] - 1)}, and move with the scrubber.`;
    show([...screens, ...charts]);
    loadPictures();
    loadCharts();
    keepAddress();
  };
  const playhead = new Playhead(episode, whole(view.options.step, 0, Infinity, null), {
    onMove: move,
    isLoaded: (step) => screens.every(({ track }) => track.row(step)),
    signal: view.signal,
  });

  const actions = [
    npzButton(view, episode),
    screens.length > 0 &&
      gifButton(view, episode, screens, () => ({ span, speed: playhead.speed })),
    deleteButton(view, info.name, episode, mayWrite),
  ];
  const elements = (parts) => parts.map((part) => part.element);
  fill(
    view.root,
    h(
      "div.spread",
      null,
      h("div.title", null, h("h1.code", null, id), about),
      h("div.row.tight", null, actions),
    ),
    playhead.element,
    h(
      "div.stage",
      null,
      screens.length > 0 && h("div.card.screens", null, elements(screens)),
      h("div.card.charts", null, spanNote, elements(charts)),
    ),
    keyHelp(),
  );
  playhead.refresh();

  // An ended episode can still be trimmed or erased, but there is no hurry to learn of that.
  let due = 0;
  view.poll(300, async () => {
    if (!episode.running && performance.now() < due) return;
    const hadOneRow = episode.stop === 1;
    await update();
    due = performance.now() + 5000;
    playhead.refresh();
    if (!hadOneRow || episode.stop === 1) return;
    // Row 0 often lacks the action, so the schema may have grown with the second row.
    const { fields } = await view.server.json(datasetPath(info.name));
    if (JSON.stringify(fields) !== JSON.stringify(info.fields))
      dispatchEvent(new Event("hashchange"));
  });
}
