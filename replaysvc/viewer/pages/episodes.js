// The table of episodes. The server sorts, filters and pages, so its size does not matter here.

import { link, remember, whole } from "../lib/address.js";
import { fill, h, labelled, select } from "../lib/dom.js";
import { rowBytes, splitFields } from "../lib/fields.js";
import { count, moment, number, tagTexts } from "../lib/format.js";
import { Painter } from "../player/painter.js";
import { episodePath, surveyPath } from "../lib/server.js";

const PAGE = 25;
const MAX_THUMBNAIL_BYTES = 1 << 19;
const FILTERS = ["text", "tag", "min_score", "max_score", "min_steps", "max_steps", "running"];
const SORTS = { length: "Steps", score: "Score", time: "Started" };

export function stateBadges({ running, first_row: first }) {
  return [
    running ? h("span.badge.live", null, "running") : h("span.badge", null, "ended"),
    first > 0 &&
      h("span.badge.warn", { title: `Rows before ${count(first)} have been erased` }, "trimmed"),
  ];
}

export function tagLinks(name, tags) {
  const href = (tag) => link([name, "episodes"], { tag });
  return tagTexts(tags).map((tag) => h("a.badge.tag", { href: href(tag) }, tag));
}

/** A function from a page of summaries to a canvas each, which gets the episode's last frame. */
function thumbnailer(view, info) {
  const [name, field] = splitFields(info.fields).pictures[0] ?? [];
  if (!field || rowBytes(field) > MAX_THUMBNAIL_BYTES) return () => [];
  const painter = new Painter(field);
  let kept = new Map();
  const draw = async (id, canvas) => {
    const query = { fields: name, start: -1 };
    // The episode may have been erased since it was listed, and the next refresh will show that.
    const reply = await view.server
      .tensors(`${episodePath(info.name, id)}/rows`, { query })
      .catch(() => null);
    if (!reply) return;
    painter.fit(reply.get(name));
    painter.paint(canvas, reply.get(name));
  };
  return (episodes) => {
    const entries = episodes.map(({ id, updated }) => {
      const old = kept.get(id);
      const canvas = old?.canvas ?? painter.canvas("Last frame");
      if (old?.updated !== updated) draw(id, canvas);
      return [id, { canvas, updated }];
    });
    kept = new Map(entries);
    return entries.map(([, { canvas }]) => canvas);
  };
}

function episodeRow(name, episode, thumbnail) {
  const href = link([name, "episodes", episode.id]);
  return h(
    "tr",
    null,
    h(
      "th",
      { scope: "row" },
      h("a.episode", { href }, thumbnail, h("span.code", null, episode.id)),
    ),
    h("td.number", null, count(episode.steps)),
    h("td.number", null, number(episode.score)),
    h("td.number", null, moment(episode.started)),
    h("td", null, h("div.badges", null, stateBadges(episode), tagLinks(name, episode.tags))),
  );
}

function filterForm(state, changed) {
  const input = (name, attributes) => h("input", { name, value: state[name], ...attributes });
  const bounds = (key, title, step) =>
    h(
      "div.control",
      null,
      h("span", null, title),
      h(
        "div.row.tight",
        null,
        input(`min_${key}`, {
          type: "number",
          step,
          placeholder: "from",
          "aria-label": `${title} from`,
        }),
        input(`max_${key}`, {
          type: "number",
          step,
          placeholder: "to",
          "aria-label": `${title} to`,
        }),
      ),
    );
  const states = [
    ["", "any"],
    ["true", "running"],
    ["false", "ended"],
  ];
  const form = h(
    "form.row.controls",
    { role: "search", onsubmit: (event) => event.preventDefault() },
    labelled("Id contains", input("text", { type: "search" })),
    labelled("Tag", input("tag", { type: "search", placeholder: "tag or key=value" })),
    bounds("steps", "Steps", 1),
    bounds("score", "Score", "any"),
    labelled("State", select({ name: "running" }, states, state.running)),
  );
  form.addEventListener("input", () => changed(Object.fromEntries(new FormData(form))));
  return form;
}

function serverQuery({ min_steps: low, max_steps: high, page, ...rest }) {
  const rows = (steps) => (steps && Number.isFinite(Number(steps)) ? Math.floor(steps) + 1 : null);
  return {
    ...rest,
    min_length: rows(low),
    max_length: rows(high),
    offset: (page - 1) * PAGE,
    limit: PAGE,
  };
}

export function episodesPage(view, info) {
  const { options } = view;
  const state = {
    ...Object.fromEntries(FILTERS.map((key) => [key, options[key] ?? ""])),
    sort: Object.hasOwn(SORTS, options.sort) ? options.sort : "time",
    order: options.order === "asc" ? "asc" : "desc",
    page: whole(options.page, 1, 1e12, 1),
  };
  let [pages, drawn] = [1, null];
  const thumbnails = thumbnailer(view, info);
  const [body, summary] = [h("tbody"), h("span.note", { role: "status" })];

  const change = (changes) => {
    Object.assign(state, { page: 1 }, changes);
    remember(state);
    load();
  };
  const sorters = Object.entries(SORTS).map(([sort, title]) => {
    const onclick = () =>
      change({ sort, order: sort === state.sort && state.order === "desc" ? "asc" : "desc" });
    return [sort, h("th.number", { scope: "col" }, h("button.sort", { onclick }, title))];
  });
  const turners = [
    ["First", () => 1],
    ["Previous", () => Math.max(1, state.page - 1)],
    ["Next", () => Math.min(pages, state.page + 1)],
    ["Last", () => pages],
  ].map(([title, target]) => [
    target,
    h("button", { onclick: () => change({ page: target() }) }, title),
  ]);

  const load = view.latest(async () => {
    const asked = JSON.stringify(state);
    const page = await view.server.json(surveyPath(info.name, "episodes"), {
      query: serverQuery(state),
    });
    if (asked !== JSON.stringify(state)) return;
    const { episodes, offset, matches } = page;
    [state.page, pages] = [offset / PAGE + 1, Math.max(1, Math.ceil(matches / PAGE))];
    // A button that is truly disabled would drop the keyboard's focus.
    for (const [target, button] of turners) button.ariaDisabled = target() === state.page;
    for (const [sort, head] of sorters)
      head.ariaSort = sort === state.sort ? `${state.order}ending` : null;
    const filtered = FILTERS.some((key) => state[key]);
    summary.textContent = matches
      ? `${count(offset + 1)}–${count(offset + episodes.length)} of ${count(matches)}`
      : filtered
        ? "No episode matches."
        : "There are no episodes yet.";
    if (drawn === JSON.stringify(episodes)) return;
    drawn = JSON.stringify(episodes);
    const canvases = thumbnails(episodes);
    fill(
      body,
      episodes.map((episode, index) => episodeRow(info.name, episode, canvases[index])),
    );
  });

  const head = (title) => h("th", { scope: "col" }, title);
  const heads = h(
    "tr",
    null,
    head("Episode"),
    sorters.map(([, cell]) => cell),
    head("State and tags"),
  );
  const pager = h(
    "div.row.tight",
    null,
    summary,
    turners.map(([, button]) => button),
  );
  fill(
    view.root,
    h("div.spread.bottom", null, filterForm(state, change), pager),
    h("div.card.flush.scroll", null, h("table.episodes", null, h("thead", null, heads), body)),
  );
  // Rows stay put while someone is about to pick one.
  view.poll(3000, () => (body.matches(":hover, :focus-within") ? undefined : load()));
}
