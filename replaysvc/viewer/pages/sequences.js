// A batch's sequences as film strips or charts. Each cell links to the episode and step it holds.

import { plot, ticks } from "../charts/plot.js";
import { loadSeries } from "../charts/series.js";
import { describe } from "../charts/values.js";
import { link } from "../lib/address.js";
import { fill, h, percent } from "../lib/dom.js";
import { elementName, fieldsOf, isText, isUnder, lacking } from "../lib/fields.js";
import { count, exact, number, plural } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import * as rows from "../lib/rows.js";

// Pictures are fetched for so many cells at once, and only while those are on the screen.
const FILM_CELLS = 16;
const LOSSLESS_BYTES = 6 << 10;
const MAX_LISTED = 32;

/** A function from a sequence's place in the batch to `all` its cells, and those that `field` has. */
function cellsOf({ header: { options, episodes }, arrays }, field) {
  const { context = 0, length, offsets = {}, fill: filling } = options;
  const width = context + length + Boolean(options.goal);
  const [given] = Object.keys(offsets)
    .filter((name) => isUnder(field.name, name))
    .sort((a, b) => b.length - a.length);
  return (sequence) => {
    const cell = (step, at) => ({
      step,
      position: at - context,
      first: arrays.get("is_first")[sequence * width + at] === 1,
      padding: step === rows.NO_STEP,
      episode: step !== rows.NO_STEP && episodes[step >> 32n],
      goal: at === context + length,
    });
    const all = Array.from(
      arrays.get("steps").subarray(sequence * width, (sequence + 1) * width),
      cell,
    );
    const real = all.filter(({ padding, goal }) => !padding && !goal);
    const filled = (own) => {
      const { step, episode } = own.position < real[0]?.position ? real[0] : (real.at(-1) ?? own);
      return filling === "edge" && own.padding && !own.goal ? { ...own, step, episode } : own;
    };
    for (const own of all) own.join = own.first && own !== real[0];
    const wanted = given ? offsets[given].map((at) => all[at + context]) : all;
    return { all, cells: wanted.map(filled) };
  };
}

const rowOf = ({ step }) => Number(step & 0xffffffffn);

/** Adds each cell's reward, and whether it is terminal or has been erased since. */
async function withOutcomes(view, server, cells) {
  const fields = fieldsOf(view).filter((field) =>
    ["is_first", "reward", "is_terminal"].includes(field.name),
  );
  const found = await rows.loadValues(
    server,
    view.name,
    fields,
    rows.stretches(cells.map(({ step }) => step)),
  );
  return cells.map((cell, at) => ({
    ...cell,
    erased: cell.step !== rows.NO_STEP && found[at].get(fields[0].name).state === rows.NO_ROW,
    reward: found[at].get("reward")?.values[0] ?? 0,
    terminal: Boolean(found[at].get("is_terminal")?.values[0]),
  }));
}

function kinds({ first, join, terminal, padding, erased, goal, position }) {
  const flags = {
    first: first && !join,
    join,
    terminal,
    padding,
    erased,
    goal,
    context: position < 0,
  };
  return Object.keys(flags).filter((kind) => flags[kind]);
}

function place(cell) {
  const where = cell.episode && !cell.erased && `step ${count(rowOf(cell))} of ${cell.episode}`;
  return [
    `Position ${cell.position}`,
    where,
    ...kinds(cell),
    cell.reward !== 0 && `reward ${number(cell.reward)}`,
  ]
    .filter(Boolean)
    .join(", ");
}

function cellLink(view, kind, cell, ...children) {
  const href =
    cell.episode &&
    !cell.erased &&
    link([view.name, "episodes", cell.episode], { step: rowOf(cell) });
  const attributes = { href: href || null, title: place(cell), "aria-label": place(cell) };
  return h(`a.${[kind, ...kinds(cell)].join(".")}`, attributes, children);
}

/** `scale` is shared by a batch's strips, so that they all have one range. */
function filmStrip(view, cells, field, scale, signal) {
  const style = { aspectRatio: field.layout.width / field.layout.height };
  const load = async (_, server) => {
    const [low, high] = scale.range ?? [];
    const width = rows.devicePixels(pane.content.firstChild.clientWidth);
    const query = {
      field: field.name,
      rows: rows.stretches(cells.map(({ step }) => step)),
      width,
      budget: LOSSLESS_BYTES,
      last: true,
      low,
      high,
    };
    const [described, pictures] = await Promise.all([
      withOutcomes(view, server, cells),
      rows.loadPictures(server, view.name, query),
    ]);
    scale.range ??= pictures[0].range;
    return () =>
      fill(
        pane.content,
        described.map((cell, at) => frame(cell, pictures[at])),
      );
  };
  const frame = (cell, picture) => {
    const canvas = h("canvas.picture", { width: 1, height: 1, style });
    if (picture.state === rows.VALUE) rows.paint(canvas, picture.panels[0]);
    const flags = [...kinds(cell), picture.state === rows.UNSET && lacking(field)].filter(Boolean);
    const reward =
      cell.reward !== 0 &&
      h("strong", null, `${cell.reward > 0 ? "+" : ""}${number(cell.reward, 3)}`);
    const under = h("div.under", null, h("span.note", null, cell.position), reward);
    return cellLink(
      view,
      "frame",
      cell,
      canvas,
      h(
        "div.flags",
        null,
        flags.map((flag) => h(`span.flag.${flag}`, null, flag)),
      ),
      under,
    );
  };
  const pane = new Pane(view, load, { lazy: true, signal });
  pane.content.classList.add("film");
  // These hold its place meanwhile.
  const blank = () => h("div", null, h("div.picture", { style }), h("div.under"));
  fill(pane.content, cells.map(blank));
  return pane.show(field.name).element;
}

/** A pane of one cell's exact values. */
function readoutPane(view, field, signal) {
  const load = async ({ text, step }, server) => {
    const [row] = await rows.loadValues(server, view.name, [field], `${step}:1`);
    const cell = row.get(field.name);
    const entry = (value, element) =>
      h(
        "span",
        null,
        h("span.note", null, elementName(field, element)),
        " ",
        exact(value, field.dtype),
      );
    const listed = cell.state === rows.VALUE && cell.values.length > 1;
    const values = listed
      ? Array.from(cell.values.slice(0, MAX_LISTED), entry)
      : describe(field, cell);
    const more =
      listed &&
      cell.values.length > MAX_LISTED &&
      h("span.note", null, "Click the cell for the rest.");
    return () =>
      fill(
        pane.content,
        h(
          "div.cell-values.now",
          null,
          h("span.note", null, `${text}:`),
          step < 0 ? "zeros" : values,
          more,
        ),
      );
  };
  const pane = new Pane(view, load, { patient: true, signal });
  return pane;
}

function seriesStrip(view, cells, field, signal) {
  const readout = readoutPane(view, field, signal);
  const read = (cell) => readout.show({ text: place(cell), step: String(cell.step) });
  const load = async (_, server) => {
    const query = { field: field.name, rows: rows.stretches(cells.map(({ step }) => step)) };
    const charted = isText(field)
      ? {}
      : loadSeries(server, view.name, query, pane.element.clientWidth - 64);
    const [described, { marks, down }] = await Promise.all([
      withOutcomes(view, server, cells),
      charted,
    ]);
    const column = (cell, at) => {
      const own = cellLink(view, "cell", cell, cell.reward !== 0 && h("span.rewarded"));
      for (const event of ["pointerenter", "focus"]) own.addEventListener(event, () => read(cell));
      Object.assign(own.style, {
        left: percent(at / cells.length),
        width: percent(1 / cells.length),
      });
      const flag = kinds(cell).find((kind) => ["first", "join", "terminal", "goal"].includes(kind));
      if (flag) own.append(h(`span.flag.${flag}`, null, flag));
      return own;
    };
    const across = ticks(0, cells.length - 1, 16, 1).map((at) => [
      (at + 0.5) / cells.length,
      count(cells[at].position),
    ]);
    return () => {
      const drawn = plot(field.name, { across, down }, marks, described.map(column));
      drawn.role = "group";
      fill(pane.content, drawn, readout.element);
      read(described.find(({ padding }) => !padding) ?? described[0]);
    };
  };
  const pane = new Pane(view, load, { lazy: true, signal });
  pane.element.classList.add("strip", isText(field) ? "of-text" : "of-numbers");
  return pane.show(field.name).element;
}

function heading({ arrays }, sequence, all) {
  const joins = all.filter(({ join }) => join).map(({ position }) => position);
  const padded = all.filter(({ padding }) => padding).length;
  const weight = arrays.get("sample/weight")?.[sequence];
  const about = [
    joins.length ? `${joins.length > 1 ? "joins" : "join"} at ${joins.join(", ")}` : "no join",
    padded && `${plural(padded, "row")} of padding`,
    weight !== undefined && `weight ${exact(weight, "float32")}`,
    arrays.get("sample/online")?.[sequence] && "from the online queue",
  ];
  const title = `Sequence ${arrays.get("number")[sequence]} `;
  return h("h3", null, title, h("span.note", null, about.filter(Boolean).join(", ")));
}

/** A section for each sequence. It is made, and its rows are fetched, when it comes into sight. */
export function sequences(view, batch, field, signal) {
  const [cellsAt, scale] = [cellsOf(batch, field), {}];
  const strips = (cells) => {
    if (!field.layout) return seriesStrip(view, cells, field, signal);
    const part = (_, at) =>
      filmStrip(view, cells.slice(at * FILM_CELLS, (at + 1) * FILM_CELLS), field, scale, signal);
    return Array.from({ length: Math.ceil(cells.length / FILM_CELLS) }, part);
  };
  const make = ({ target, isIntersecting }) => {
    if (!isIntersecting) return;
    observer.unobserve(target);
    const sequence = Number(target.dataset.sequence);
    const { all, cells } = cellsAt(sequence);
    fill(target, heading(batch, sequence, all), strips(cells));
  };
  const observer = new IntersectionObserver((entries) => entries.forEach(make), {
    rootMargin: "400px",
  });
  signal.addEventListener("abort", () => observer.disconnect());
  return Array.from(batch.arrays.get("number"), (_, sequence) => {
    const section = h("section.sequence", { "data-sequence": sequence });
    observer.observe(section);
    return section;
  });
}
