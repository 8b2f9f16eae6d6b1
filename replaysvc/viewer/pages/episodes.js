// The table of episodes. The server sorts, filters and pages, so its size does not matter here.

import { go, link, remember, whole } from "../lib/address.js";
import { confirmErasure, fill, h, labelled, say, select } from "../lib/dom.js";
import { fieldsOf } from "../lib/fields.js";
import { FILTERS, listOptions, serverFilters } from "../lib/filters.js";
import { count, moment, plural } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { devicePixels, loadPictures, paint, stretches, VALUE } from "../lib/rows.js";
import { viewerPath } from "../lib/server.js";
import { score, stateBadges, tagLink } from "./badges.js";

const PAGE = 25;
const TAGS_SHOWN = 8;
const [THUMBNAIL_SIDE, THUMBNAIL_BYTES] = [40, 4096];
const SORTS = { length: "Steps", score: "Score", time: "Started" };

/** A function that paints each episode's last frame into its row of `body`. */
function thumbnailer(view, body) {
  const field = fieldsOf(view).find(({ layout }) => layout);
  const load = async (steps, server) => {
    const sizes = { width: devicePixels(THUMBNAIL_SIDE), budget: THUMBNAIL_BYTES, last: true };
    const query = { field: field.name, rows: stretches(steps.map(BigInt)), ...sizes };
    const found = await loadPictures(server, view.name, query);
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

function episodeRow(name, episode, options, thumbnail) {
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
    h("td.number", null, count(episode.steps)),
    h("td.number", null, score(episode)),
    h("td.number", null, moment(episode.started)),
    h("td", null, h("div.badges", null, badges)),
  );
}

function filterForm(state, changed) {
  const input = (name, attributes) => h("input", { name, value: state[name], ...attributes });
  const bounds = (key, title, step) => {
    const end = (side, word) =>
      input(`${side}_${key}`, {
        type: "number",
        step,
        placeholder: word,
        "aria-label": `${title} ${word}`,
      });
    const ends = h("div.row.tight", null, end("min", "from"), end("max", "to"));
    return h("div.control", null, h("span", null, title), ends);
  };
  const states = [
    ["", "any"],
    ["true", "running"],
    ["false", "ended"],
  ];
  return h(
    "form.row.controls",
    {
      role: "search",
      onsubmit: (event) => event.preventDefault(),
      oninput: ({ target }) => changed({ [target.name]: target.value }, target),
    },
    labelled("Id contains", input("text", { type: "search" })),
    labelled("Tag", input("tag", { type: "search", placeholder: "tag or key=value" })),
    bounds("steps", "Steps", 1),
    bounds("score", "Score", "any"),
    labelled("State", select({ name: "running" }, states, state.running)),
  );
}

/** Counts the episodes that match now, and erases those if the user agrees. */
async function eraseMatching(view, state) {
  const [path, query] = [viewerPath(view.name, "episodes"), serverFilters(state)];
  const { counted } = await view.server.json(path, { query: { ...query, limit: 1 } });
  const many = plural(counted.matches, "episode");
  const filters = FILTERS.filter((key) => state[key]).map((key) => `${key} ${state[key]}`);
  const text = `The ${many} with ${filters.join(", ")} will be erased for good.`;
  if (!(await confirmErasure(view.root, `Delete ${many}?`, `Erase ${many}`, text))) return "";
  const { erased } = await view.server.json(path, {
    method: "DELETE",
    query: { ...query, ...counted },
  });
  const left = erased < counted.matches ? " The others have changed or gone since the count." : "";
  return `Erased ${plural(erased, "episode")}.${left}`;
}

export function episodesPage(view) {
  const state = { sort: "time", order: "desc", ...listOptions(view.options) };
  state.page = whole(view.options.page, 1, 1e12, 1);
  let [pages, typedIn, drawn, listed] = [1, null, {}, null];
  const [body, summary] = [h("tbody"), h("span.note", { role: "status" })];
  const [held, done] = [h("p.note", { hidden: true }), h("p.note", { hidden: true })];
  const thumbnails = thumbnailer(view, body);

  const change = (changes, control = null) => {
    Object.assign(state, { page: 1 }, changes);
    // A word that is typed is one step back, and not one for each letter.
    (control?.matches("input") && control === typedIn ? remember : go)(state);
    typedIn = control;
    say(done, "");
    pane.show({ ...state });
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
  const erase = () =>
    view.attempt(async () => {
      say(done, await eraseMatching(view, state));
      drawn = {};
      pane.refresh();
    });
  const eraser = h("button.danger", { onclick: erase, hidden: true }, "Delete these…");

  const draw = (asked, { episodes, offset, matches }) => {
    const [key, ids] = [JSON.stringify(asked), episodes.map(({ id }) => id).join("/")];
    // Rows stay put while someone is about to pick one.
    const stays = drawn.key === key && drawn.ids !== ids && body.matches(":hover, :focus-within");
    say(held, stays ? "The list has changed, and will be shown once the pointer leaves it." : "");
    if (stays) return;
    drawn = { key, ids };
    [state.page, pages] = [offset / PAGE + 1, Math.max(1, Math.ceil(matches / PAGE))];
    // A button that is truly disabled would drop the keyboard's focus.
    for (const [target, button] of turners) button.ariaDisabled = target() === state.page;
    for (const [sort, head] of sorters)
      head.ariaSort = sort === state.sort ? `${state.order}ending` : null;
    const filtered = FILTERS.some((name) => state[name]);
    eraser.hidden = !(filtered && matches && view.mayWrite);
    summary.textContent = matches
      ? `${count(offset + 1)}–${count(offset + episodes.length)} of ${count(matches)}`
      : filtered
        ? "No episode matches."
        : "There are no episodes yet.";
    const usual = state.sort === "time" && state.order === "desc";
    const options = listOptions(usual ? { ...state, sort: null, order: null } : state);
    const text = JSON.stringify([episodes, options]);
    if (listed !== text) {
      fill(
        body,
        episodes.map((episode) =>
          episodeRow(view.name, episode, options, thumbnails.canvas(episode)),
        ),
      );
    }
    listed = text;
    thumbnails.update();
  };
  const pane = new Pane(view, async (asked, server) => {
    const query = { ...serverFilters(asked), offset: (asked.page - 1) * PAGE, limit: PAGE };
    const page = await server.json(viewerPath(view.name, "episodes"), { query });
    return () => draw(asked, page);
  });
  body.addEventListener("pointerleave", () => held.hidden || pane.refresh());

  const head = (title) => h("th", { scope: "col" }, title);
  const heads = [head("Episode"), sorters.map(([, cell]) => cell), head("State and tags")];
  const pager = h(
    "div.row.tight",
    null,
    summary,
    turners.map(([, button]) => button),
    eraser,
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
