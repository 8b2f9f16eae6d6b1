// A batch: the one that some options of `sample` give, or the last that a learner has had.

import { go, remember } from "../lib/address.js";
import { fill, h, labelled, refill, select } from "../lib/dom.js";
import { fieldsOf, isFlag, isPerEpisode, isUnder, mayChange, PRIORITY } from "../lib/fields.js";
import { count, timeOfDay } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { reasonInWords } from "../lib/reasons.js";
import { viewerPath } from "../lib/server.js";
import { namedLearners } from "./learners.js";
import { sequences } from "./sequences.js";

// By their names in the address: a title, and the choices or an example.
const MAIN = {
  size: ["Sequences", "8"],
  length: ["Length", "32"],
  mode: ["Mode", ["", "stitch", "within", "pad", "chain"]],
  context: ["Context", "0"],
  seed: ["Seed", ""],
};
const MORE = {
  index: ["Index", "0"],
  select: ["Select", "priority, recent or JSON"],
  recent_half_life: ["Half-life", "rows"],
  priority_exponent: ["Exponent", "1"],
  priority_anchor: ["Anchor", ["", "first", "any"]],
  tags: ["Tags", "tag, key=a|b"],
  episodes: ["Episodes", "id, id, …"],
  where: ["Start where", "boolean field"],
  balance: ["Balance by", "tag key"],
  min_score: ["Score from", ""],
  max_score: ["Score to", ""],
  ended: ["Ended only", ["", "true", "false"]],
  running: ["Running", ["", "true", "false"]],
  min_length: ["Rows from", ""],
  max_length: ["Rows to", ""],
  since: ["Started from", "Unix time"],
  until: ["Started until", "Unix time"],
  split: ["Split", ["", "train", "valid"]],
  valid_fraction: ["Valid share", "0.1"],
  min_steps: ["Min steps", "1"],
  fields: ["Fields", "image, action"],
  offsets: ["Offsets", '{"image": [-1, 0]}'],
  pad_to: ["Pad to", '{"points": 512}'],
  fill: ["Fill", ["", "zeros", "edge"]],
};

const freshSeed = () => String(Math.floor(Math.random() * 1e6));

function optionsForm(state, changed) {
  const control = ([name, [title, hint]]) => {
    const value = String(state[name] ?? "");
    if (!Array.isArray(hint)) {
      return labelled(
        title,
        h(hint.length > 8 ? "input.wide" : "input.narrow", { name, value, placeholder: hint }),
      );
    }
    return labelled(
      title,
      select(
        { name },
        [...new Set([...hint, value])].map((own) => [own, own || "default"]),
        value,
      ),
    );
  };
  const apply = () => {
    form.elements.seed.value ||= freshSeed();
    changed(Object.fromEntries([...new FormData(form)].map(([key, text]) => [key, text.trim()])));
  };
  const again = () => {
    form.elements.seed.value = "";
    apply();
  };
  const form = h(
    "form.stack.tight",
    { onchange: apply, onsubmit: (event) => event.preventDefault() },
    h(
      "div.row.controls",
      null,
      Object.entries(MAIN).map(control),
      h("button.primary", { type: "button", onclick: again }, "Sample again"),
    ),
    h(
      "details",
      { open: Object.keys(MORE).some((name) => state[name]) },
      h("summary.note", null, "More options"),
      h("div.row.controls", null, Object.entries(MORE).map(control)),
    ),
  );
  return form;
}

/** Every option of the address goes to the server, which refuses those that it does not know. */
async function loadBatch(server, name, { field: _, size, ...options }) {
  if (options.learner) return server.frame(viewerPath(name, "last-batch"), { ...options, size });
  const query = {
    length: MAIN.length[1],
    ...Object.fromEntries(Object.entries(options).filter(([, own]) => own)),
  };
  return server.frame(viewerPath(name, "batch"), { ...query, batch_size: size || MAIN.size[1] });
}

function whose({ learner: { label, rank, worker, is_last: isLast }, index, drawn }, time) {
  const batch = `this ${drawn ? `batch, number ${index},` : "batch"} at ${time}.`;
  if (worker !== null)
    return `DataLoader worker ${worker} of ${label} read ${batch} It may be ahead of the training loop. `;
  const then = isLast ? "Its stream stopped there. " : "It may have taken later ones. ";
  return `${label} had ${batch} ${rank === null ? "" : then}`;
}

function caption({ header, arrays }, field) {
  const { options, learner, time, drawn } = header;
  const { batch_size: size, fields, goal: _, seed, ...rest } = options;
  const settings = Object.entries(rest).map(([key, value]) => `${key}=${JSON.stringify(value)}`);
  const here = arrays.get("number").length;
  const sent = fields
    ? fields.some((name) => isUnder(field.name, name))
    : field.role !== "log" && field.name !== PRIORITY;
  return h(
    "p.note.legend-line",
    null,
    learner ? h("strong", null, whose(header, time)) : `Sampled at ${time}.`,
    learner &&
      h(
        "code",
        null,
        [`batch_size=${size}`, ...settings, drawn && `seed=${seed}`].filter(Boolean).join(" "),
      ),
    drawn && here < size && ` ${count(here)} of its sequences came from this dataset and server.`,
    !sent &&
      field.name !== "is_first" &&
      h("strong", null, ` A learner does not get ${field.name} with these options.`),
    field.layout &&
      ` The pictures are previews${field.layout.total > 1 ? " of each stack's last frame" : ""}. Click one for its step.`,
    mayChange(field) && ` Its ${field.name} is shown as it was just now, and not as it was drawn.`,
  );
}

/** The learners to choose from. The one in the address stays, even if the server forgets it. */
function sourceMenu(view, state, chosen) {
  const key = ({ label, stream }) => JSON.stringify({ learner: label, stream });
  const menu = h("select", { onchange: () => chosen(JSON.parse(menu.value)) });
  const list = () => {
    const learners = namedLearners(view.dataset);
    const named = view.dataset.learners.filter(({ label }) => label === state.learner);
    const own = named.find(({ stream }) => stream === Number(state.stream)) ?? named[0];
    const missing = state.learner && !own && [key({ label: state.learner }), state.learner];
    const choices = [
      ["{}", "A new sample"],
      ...learners.map((one) => [key(one), one.name]),
      missing,
    ];
    refill(
      menu,
      choices.filter(Boolean).map(([value, text]) => h("option", { value }, text)),
    );
    menu.value = own ? key(own) : (missing?.[0] ?? "{}");
  };
  view.watch(() => document.activeElement !== menu && list());
  return menu;
}

export function batchPage(view) {
  const observedFirst = (field) =>
    field.layout
      ? 0
      : field.role === "observation" && field.dtype !== "str" && !isPerEpisode(field)
        ? 1
        : 2 + isFlag(field);
  const fields = fieldsOf(view).sort((a, b) => observedFirst(a) - observedFirst(b));
  const { batch_size: size, ...options } = view.options;
  const state = { size, ...options };
  if (!state.learner && !state.seed) remember({ seed: (state.seed = freshSeed()) });
  let [batch, drawing, looks, waiting] = [null, null, 0, false];

  const draw = () => {
    drawing?.abort();
    drawing = new AbortController();
    const field = state.field ? fields.find(({ name }) => name === state.field) : fields[0];
    if (!field)
      return fill(pane.content, h("p.card.nothing", null, `There is no field ${state.field}.`));
    fill(
      pane.content,
      caption(batch, field),
      h("div.card.strips", null, sequences(view, batch, field, drawing.signal)),
    );
  };
  const pane = new Pane(view, async ({ asked }, server) => {
    drawing?.abort();
    [batch, waiting] = [null, false];
    try {
      const found = await loadBatch(server, view.name, asked);
      return () => {
        batch = found;
        batch.header.time = timeOfDay(Date.now() - 1000 * found.header.seconds);
        // Back, a reload and a shared link all come to this very batch.
        remember({ kept: (state.kept = found.header.kept) });
        draw();
      };
    } catch (error) {
      if (!error.details?.reason) throw error;
      waiting = true;
      return () =>
        fill(
          pane.content,
          h(
            "p.card.nothing",
            null,
            `A learner would wait: ${reasonInWords(error.details.reason)}.`,
          ),
        );
    }
  });
  const load = () => pane.show({ asked: { ...state }, looks: looks++ });
  view.watch(({ old }) => waiting && !old && pane.refresh());
  const controls = h("div");
  const replace = (changes) => {
    for (const key of Object.keys(state)) if (key !== "field") delete state[key];
    go(Object.assign(state, changes));
    load();
  };
  const latest = () => replace({ learner: state.learner, stream: state.stream });
  const arrange = () =>
    fill(
      controls,
      state.learner
        ? h("button.primary", { onclick: latest }, "Show its latest")
        : optionsForm(state, replace),
    );
  const source = sourceMenu(view, state, (chosen) => {
    replace(chosen.learner ? chosen : { seed: freshSeed() });
    arrange();
  });
  const onchange = ({ target }) => {
    go(Object.assign(state, { field: target.value }));
    if (batch) draw();
  };
  const names = [...new Set([...fields.map(({ name }) => name), state.field].filter(Boolean))];
  const menu = select(
    { onchange },
    names.map((name) => [name, name]),
    state.field,
  );
  const note = h(
    "span.note",
    null,
    "Looking takes none of the limiter's credit, and changes no learner's stream.",
  );
  fill(
    view.root,
    h("div.row.controls", null, labelled("Batch", source), labelled("Field", menu), note),
    arrange(),
    pane.element,
  );
  pane.content.classList.add("stack", "tight");
  load();
}
