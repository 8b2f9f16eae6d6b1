// A sampled batch as a film strip, with the joins between its episodes marked.

import { remember, whole } from "../lib/address.js";
import { fill, h, labelled, percent, select } from "../lib/dom.js";
import { elements, isFlag, pictureLayout, rowBytes, splitFields } from "../lib/fields.js";
import { bytes, count, number, plural } from "../lib/format.js";
import { Painter } from "../player/painter.js";
import { plot, ticks } from "../charts/plot.js";
import { drawSeries } from "../charts/series.js";
import { datasetPath } from "../lib/server.js";

const MODES = ["stitch", "within", "pad"];
const [MAX_SEQUENCES, MAX_LENGTH] = [64, 1024];
const [MAX_FRAMES, MAX_BYTES] = [4096, 256e6];

const freshSeed = () => Math.floor(Math.random() * 1e6);

/** For each sequence, its cells: the field's `row` there, and what else the batch says of it. */
function sequences(batch, { field: name, size, length }, field) {
  const width = elements(field);
  const cell = (at, position) => ({
    position,
    row: batch.get(name).subarray(at * width, (at + 1) * width),
    first: batch.get("is_first")[at] === 1,
    padding: batch.get("sample/mask")?.[at] === 0,
    terminal: Boolean(batch.get("is_terminal")?.[at]),
    reward: batch.get("reward")?.[at] ?? 0,
  });
  return Array.from({ length: size }, (_, b) =>
    Array.from({ length }, (_, t) => cell(b * length + t, t)),
  );
}

function filmStrip(cells, painter) {
  const frame = ({ position, row, first, padding, terminal, reward }) => {
    const canvas = painter.canvas(`Position ${position}`);
    const kind = padding ? ".padding" : first ? (position ? ".first.join" : ".first") : "";
    return h(
      `li.frame${kind}`,
      null,
      padding ? canvas : painter.paint(canvas, row),
      first && h("span.flag", null, position ? "join" : "first"),
      terminal && h("span.flag.terminal", null, "terminal"),
      h(
        "div.under",
        null,
        h("span.note", null, position),
        reward !== 0 &&
          h("strong", { title: "Reward" }, `${reward > 0 ? "+" : ""}${number(reward, 2)}`),
      ),
    );
  };
  return h("ol.film", null, cells.map(frame));
}

function seriesStrip(cells, name, field) {
  const { marks, down } = drawSeries(
    field,
    cells.map(({ row, padding }) => (padding ? undefined : row)),
  );
  const mark = ({ position }) =>
    h(
      position ? "div.seam.join" : "div.seam",
      { style: { left: percent(position / cells.length) } },
      h("span.flag", null, position ? "join" : "first"),
    );
  const across = ticks(0, cells.length - 1, 16, 1).map((at) => [
    (at + 0.5) / cells.length,
    count(at),
  ]);
  return plot(name, { across, down }, marks, cells.filter((cell) => cell.first).map(mark));
}

function heading(cells, index) {
  const joins = cells.filter((cell) => cell.first && cell.position).map((cell) => cell.position);
  const padded = cells.filter((cell) => cell.padding).length;
  const about = [
    joins.length ? `${joins.length > 1 ? "joins" : "join"} at ${joins.join(", ")}` : "no join",
    padded ? `, ${plural(padded, "row")} of padding` : "",
    `, reward ${number(cells.reduce((sum, cell) => sum + cell.reward, 0))}`,
  ];
  return h("h3", null, `Sequence ${index} `, h("span.note", null, about.join("")));
}

function optionsForm(state, names, changed) {
  const input = (name, min, max) =>
    h("input", { name, type: "number", min, max, required: true, value: state[name] });
  const choice = (name, values) =>
    select(
      { name },
      values.map((value) => [value, value]),
      state[name],
    );
  const apply = () => form.reportValidity() && changed(Object.fromEntries(new FormData(form)));
  const again = () => {
    form.elements.seed.value = freshSeed();
    apply();
  };
  const form = h(
    "form.row.controls",
    { onchange: apply, onsubmit: (event) => event.preventDefault() },
    labelled("Field", choice("field", names)),
    labelled("Sequences", input("size", 1, MAX_SEQUENCES)),
    labelled("Length", input("length", 1, MAX_LENGTH)),
    labelled("Mode", choice("mode", MODES)),
    labelled("Seed", input("seed", 0, Number.MAX_SAFE_INTEGER)),
    h("button.primary", { type: "button", onclick: again }, "Sample again"),
  );
  return form;
}

export function batchPage(view, info) {
  const { pictures, series } = splitFields(info.fields);
  const observed = series.filter(([, field]) => field.role === "observation");
  const fields = new Map([
    ...pictures,
    ...observed,
    ...series.filter(([name]) => !isFlag(name)),
    ...series,
  ]);
  if (!info.steps) {
    fill(
      view.root,
      h("p.card.nothing", null, "There is nothing to sample until an episode has two rows."),
    );
    return;
  }
  const names = [...fields.keys()];
  const parse = (options) => ({
    field: fields.has(options.field) ? options.field : names[0],
    size: whole(options.size, 1, MAX_SEQUENCES, 8),
    length: whole(options.length, 1, MAX_LENGTH, 32),
    mode: MODES.includes(options.mode) ? options.mode : MODES[0],
    seed: whole(options.seed, 0, Number.MAX_SAFE_INTEGER, freshSeed()),
  });
  let state = parse(view.options);
  const strips = h("div.card.strips");

  const sample = async (asked, field) => {
    const { size, length, mode, seed } = asked;
    const wanted = [asked.field, "reward", "is_terminal"].filter((name) => fields.has(name));
    // Not limited: a look must not use up the rows that a learner is owed.
    const body = {
      batch_size: size,
      length,
      mode,
      seed,
      fields: [...new Set(wanted)],
      limited: false,
      timeout: 0,
    };
    const batch = await view.server.tensors(`${datasetPath(info.name)}/sample`, {
      method: "POST",
      body,
    });
    const painter = pictureLayout(field) && new Painter(field);
    painter?.fit(batch.get(asked.field));
    const strip = (cells) =>
      painter ? filmStrip(cells, painter) : seriesStrip(cells, asked.field, field);
    return [
      field.role === "log" &&
        h("p.note", null, "This is a log field, which a learner gets only if it asks."),
      sequences(batch, asked, field).map((cells, index) =>
        h("section", null, heading(cells, index), strip(cells)),
      ),
    ];
  };
  const load = view.latest(async () => {
    const [field, cells] = [fields.get(state.field), state.size * state.length];
    const say = (text) => h("p.nothing", null, text);
    remember(state);
    if (cells * rowBytes(field) > MAX_BYTES || (pictureLayout(field) && cells > MAX_FRAMES)) {
      const limit = `${count(MAX_FRAMES)} frames or ${bytes(MAX_BYTES)}`;
      fill(strips, say(`That is more than ${limit}. Ask for fewer or shorter sequences.`));
      return;
    }
    const content = await sample(state, field).catch((error) => {
      if (!error.details?.reason) throw error;
      return say(`A learner would wait: ${error.details.reason}.`);
    });
    fill(strips, content);
  });

  const form = optionsForm(state, names, (options) => {
    state = parse(options);
    load();
  });
  const legend = h(
    "p.note",
    null,
    h("code", null, "is_first"),
    " is true where a sequence starts, and at each join to another episode. Looking uses none of the limiter's credit.",
  );
  fill(view.root, form, legend, strips);
  load();
}
