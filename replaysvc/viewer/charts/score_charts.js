// Score over time, and the histogram of lengths.

import { link } from "../lib/address.js";
import { fill, h, percent, svg } from "../lib/dom.js";
import { count, moment, number, period, plural } from "../lib/format.js";
import { drawing, plot, ticks, trace, verticalScale } from "./plot.js";
import { Pane } from "../lib/pane.js";
import { viewerPath } from "../lib/server.js";

const nothing = (text) => h("p.nothing", null, text);

/** A pane of `draw(profile)`, which follows the episodes of the dataset that `activity()` gives. */
export function profilePane(view, activity, draw, signal) {
  const { identity, info } = activity();
  const load = async (_, server) => {
    const profile = await server.with({ identity }).json(viewerPath(info.name, "profile"));
    return () => fill(pane.content, draw(profile));
  };
  const version = () => {
    const { info: now } = activity();
    return [
      now.total_episodes,
      now.total_steps,
      now.episodes,
      now.running_episodes,
      now.rows,
    ].join();
  };
  const pane = new Pane(view, load, { lazy: true, signal });
  return pane.show(identity).keepFresh(2000, version);
}

export function scorePlot({ scores, not_finite: notFinite }) {
  if (!scores.length)
    return nothing(notFinite ? "No score is finite." : "No episode has ended yet.");
  const total = scores.reduce((sum, group) => sum + group.episodes, 0);
  const [low, high] = [
    Math.min(...scores.map((g) => g.low)),
    Math.max(...scores.map((g) => g.high)),
  ];
  const scale = verticalScale(low, high, 5);
  let before = 0;
  const middles = scores.map(({ episodes }) => ((before += episodes) - episodes / 2) / total);
  const points = (key) => scores.map((group, index) => [middles[index], scale.at(group[key])]);
  const about = ({ episodes, started, low, mean, high }) =>
    episodes === 1
      ? `${number(mean)}\n${moment(started)}`
      : `mean ${number(mean)}, from ${number(low)} to ${number(high)}\n` +
        `${count(episodes)} episodes from ${moment(started)}`;
  const hovers = scores.map(({ episodes }, index) => {
    const style = {
      left: percent(middles[index] - episodes / total / 2),
      width: percent(episodes / total),
    };
    return h("div.column", { style, title: about(scores[index]) });
  });
  const [first, last] = [scores[0], scores.at(-1)];
  const across = ticks(1, total, 6, 1).map((place) => [(place - 0.5) / total, count(place)]);
  const caption = [
    `${plural(total, "ended episode")}, oldest first: ${period(first.started, last.started)}.`,
    total > scores.length && " The line is their mean, and the band their range.",
    notFinite > 0 && ` Left out: ${count(notFinite)} with a score that is not finite.`,
  ];
  return [
    plot(
      `Score of ${plural(total, "episode")}, from ${number(first.mean)} to ${number(last.mean)}`,
      { across, down: scale.labels },
      drawing(
        svg("path", { class: "band", d: trace([...points("high"), ...points("low").reverse()]) }),
        svg("path", { class: "line series-0", d: trace(points("mean")) }),
        total === scores.length &&
          svg("path", {
            class: "line dots series-0",
            d: points("mean")
              .map((p) => trace([p]))
              .join(""),
          }),
      ),
      hovers,
    ),
    h("p.note.caption", null, caption),
  ];
}

export function lengthPlot({ lengths }, name) {
  if (!lengths.length) return nothing("No episode has ended yet.");
  const scale = verticalScale(0, Math.max(...lengths.map((bin) => bin.episodes)), 5, 1);
  const [low, high] = [lengths[0].low, lengths.at(-1).high];
  const exact = lengths[0].low === lengths[0].high;
  const bars = lengths.map((bin, index) => {
    const steps = exact ? count(bin.low) : `${count(bin.low)} to ${count(bin.high)}`;
    const href = link([name, "episodes"], {
      min_steps: bin.low,
      max_steps: bin.high,
      running: false,
    });
    const bar =
      bin.episodes > 0 && h("div.bar", { style: { height: percent(1 - scale.at(bin.episodes)) } });
    const title = `${plural(bin.episodes, "episode")} of ${steps} steps`;
    const style = { left: percent(index / lengths.length), width: percent(1 / lengths.length) };
    // The table's own filters do the same by keyboard, without thirty more stops for Tab.
    return h("a.column", { style, title, href, tabindex: -1 }, bar);
  });
  const place = (steps) => [(steps - low + (exact ? 0.5 : 0)) / (high - low + 1), count(steps)];
  const axes = { across: ticks(low, high, 6, 1).map(place), down: scale.labels };
  return [
    plot(`Histogram of lengths from ${count(low)} to ${count(high)} steps`, axes, bars),
    h("p.note.caption", null, "Ended episodes by their steps. Click a bar to list them."),
  ];
}
