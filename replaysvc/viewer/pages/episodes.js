// The table of episodes. The server sorts, filters and pages, so its size does not matter here.

import { go, link, remember, whole } from "../lib/address.js";
import { fill, h, refill, say } from "../lib/dom.js";
import { fieldsOf } from "../lib/fields.js";
import { isFiltered, listOptions, serverFilters } from "../lib/filters.js";
import { count, moment } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { devicePixels, loadPictures, paint, stretches, UNSET, VALUE } from "../lib/rows.js";
import { viewerPath } from "../lib/server.js";
import { score, stateBadges, tagLink } from "./badges.js";
import { filterForm } from "./filter_form.js";
import { problemLink } from "./problems.js";
import { eraseAll, tagAll } from "./selection.js";

const PAGE = 25;
const TAGS_SHOWN = 8;
const [THUMBNAIL_SIDE, THUMBNAIL_BYTES] = [40, 4096];
const SORTS = { length: "Steps", score: "Score", time: "Started" };

/** A function that paints each episode's last frame into its row of `body`. */
function thumbnailer(view, body) {
  const field = fieldsOf(view).find(({ layout }) => layout);
  const load = async (steps, server) => {
    const sizes = { width: devicePixels(THUMBNAIL_SIDE), budget: THUMBNAIL_BYTES, last: true };
    const fetch = (rows) =>
      loadPictures(server, view.name, { field: field.name, rows: stretches(rows), ...sizes });
    const found = await fetch(steps.map(BigInt));
    // A last row may have an action and no observation.
    const lacks = (at) => found[at].state === UNSET && BigInt(steps[at]) & 0xffffffffn;
    const absent = [...steps.keys()].filter(lacks);
    const earlier = absent.length ? await fetch(absent.map((at) => BigInt(steps[at]) - 1n)) : [];
    earlier.forEach((row, at) => (found[absent[at]] = row));
    return () => {
      shown = new Map(steps.map((step, at) => [step, found[at]]));
      paintAll();
    };
  };
  let shown = new Map();
  const paintAll = () => {
    for (const canvas of body.querySelectorAll("canvas")) {
      const row = shown.get(canvas.dataset.step);
      if (row?.state === VALUE) paint(canvas, row.panels[0]);
    }
  };
  const pane = new Pane(view, load, { patient: true });
  return {
    element: pane.element,
    canvas: ({ origin, first_row: first, steps }) =>
      field &&
      h("canvas.picture", {
        "data-step": BigInt(origin) + BigInt(first + steps),
        role: "img",
        "aria-label": "Last frame",
      }),
    update() {
      const steps = [...body.querySelectorAll("canvas")].map((canvas) => canvas.dataset.step);
      paintAll();
      if (steps.length) pane.show(steps, true);
    },
  };
}

function episodeRow(name, episode, problems, options, thumbnail) {
  const { id, tags } = episode;
  const href = link([name, "episodes", id], options);
  const more =
    tags.length > TAGS_SHOWN && h("a.badge", { href }, `${tags.length - TAGS_SHOWN} more`);
  const badges = [
    stateBadges(episode),
    tags.slice(0, TAGS_SHOWN).map((tag) => tagLink(name, tag)),
    more,
  ];
  return h(
    "tr",
    null,
    h("th", { scope: "row" }, h("a.episode", { href }, thumbnail, h("span.code", null, id))),
    h("td.number", { "data-title": "Steps" }, count(episode.steps)),
    h("td.number", { "data-title": "Score" }, score(episode)),
    h("td.number", null, moment(episode.started)),
    h(
      "td",
      null,
      h("div.badges", null, badges),
      problems.map((problem) => problemLink(name, problem, options)),
    ),
  );
}

export function episodesPage(view) {
  const state = { sort: "time", order: "desc", ...listOptions(view.options) };
  state.page = whole(view.options.page, 1, 1e12, 1);
  let [pages, typedIn, drawn] = [1, null, {}];
  const [body, summary] = [h("tbody"), h("span.note", { role: "status" })];
  const [held, done] = [h("p.note", { hidden: true }), h("p.note", { hidden: true })];
  const thumbnails = thumbnailer(view, body);

  const change = (changes, control = null) => {
    Object.assign(state, { page: 1 }, changes);
    // A word that is typed is one step back, and not one for each letter.
    (control?.matches("input") && control === typedIn ? remember : go)(state);
    typedIn = control;
    say(done, "");
    if (pane.show({ ...state }).busy) offer(null);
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
    h("button", { onclick: () => target() !== state.page && change({ page: target() }) }, title),
  ]);
  // These act on the list that is shown, and are off while another is on its way.
  let [acting, actsOn] = [false, null];
  const actor = (kind, title, act) => {
    const onclick = () =>
      view.attempt(async () => {
        if (acting || !actsOn) return;
        offer(actsOn, true);
        try {
          say(done, await act(view, actsOn));
        } finally {
          offer(actsOn, false);
        }
        drawn = {};
        pane.refresh();
      });
    return h(kind, { onclick, hidden: true }, title);
  };
  const actors = [
    actor("button", "Tag these…", tagAll),
    actor("button.danger", "Delete these…", eraseAll),
  ];
  const offer = (options, busy = acting) => {
    [actsOn, acting] = [options, busy];
    for (const button of actors) button.ariaDisabled = acting || !actsOn;
  };

  const draw = (asked, { episodes, problems, offset, matches, unread_rows: unread }) => {
    const [key, ids] = [JSON.stringify(asked), episodes.map(({ id }) => id).join("/")];
    if (unread && !document.hidden) pane.refresh();
    // Rows stay put while someone is about to pick one.
    const stays = drawn.key === key && drawn.ids !== ids && body.matches(":hover, :focus-within");
    const waiting =
      "The list has changed, and will be shown once the pointer and the focus leave it.";
    say(held, stays ? waiting : unread ? "Still looking for problems…" : "");
    if (stays) return;
    drawn = { key, ids };
    [state.page, pages] = [offset / PAGE + 1, Math.max(1, Math.ceil(matches / PAGE))];
    // A button that is truly disabled would drop the keyboard's focus.
    for (const [target, button] of turners) button.ariaDisabled = target() === state.page;
    for (const [sort, head] of sorters)
      head.ariaSort = sort === state.sort ? `${state.order}ending` : null;
    const filtered = isFiltered(asked);
    for (const button of actors) button.hidden = !(filtered && matches && view.mayWrite);
    offer(filtered ? asked : null);
    summary.textContent = matches
      ? `${count(offset + 1)}–${count(offset + episodes.length)} of ${count(matches)}`
      : filtered
        ? "No episode matches."
        : "There are no episodes yet.";
    const usual = state.sort === "time" && state.order === "desc";
    const options = listOptions(usual ? { ...state, sort: null, order: null } : state);
    const row = (episode) => {
      const own = problems.filter((problem) => problem.episode === episode.id);
      return episodeRow(view.name, episode, own, options, thumbnails.canvas(episode));
    };
    refill(body, episodes.map(row));
    thumbnails.update();
  };
  const pane = new Pane(view, async (asked, server) => {
    const query = { ...serverFilters(asked), offset: (asked.page - 1) * PAGE, limit: PAGE };
    const page = await server.json(viewerPath(view.name, "episodes"), { query });
    return () => draw(asked, page);
  });
  for (const event of ["pointerleave", "focusout"])
    body.addEventListener(event, () => held.hidden || pane.refresh());

  const head = (title) => h("th", { scope: "col" }, title);
  const heads = [head("Episode"), sorters.map(([, cell]) => cell), head("State and tags")];
  const pager = h(
    "div.row.tight",
    null,
    summary,
    turners.map(([, button]) => button),
    actors,
  );
  const table = h("table.episodes", null, h("thead", null, h("tr", null, heads)), body);
  pane.content.classList.add("stack");
  fill(
    pane.content,
    h("div.spread.pager", null, pager, held),
    h("div.card.flush.scroll", null, table),
    thumbnails.element,
  );
  fill(view.root, filterForm(state, change), done, pane.element);
  pane.show({ ...state }).keepFresh(2000);
}
