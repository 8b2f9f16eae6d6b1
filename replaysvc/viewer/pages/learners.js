// The learners that have drawn from a dataset, and what they have drawn.

import { drawsPane } from "../charts/draw_charts.js";
import { link } from "../lib/address.js";
import { card, h, refill } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";

export function learnerName({ label, batch_size: size, length, split }) {
  return `${label}, ${count(size)} × ${count(length)}${split ? `, ${split}` : ""}`;
}

export function learnersCard(view) {
  const [links, times] = [h("div.stack.tight"), h("div.stack.tight")];
  const element = card(
    "What learners draw",
    h("div.learners", null, links, times),
    drawsPane(view).element,
  );
  const entry = (learner) => {
    const href = link([view.name, "batch"], { learner: learner.label, stream: learner.stream });
    return h("a", { href }, learnerName(learner));
  };
  const last = ({ host, seconds }) =>
    h("span.note", null, `from ${host}, last batch ${duration(seconds)} ago`);
  view.watch(() => {
    const learners = view.dataset.learners.toSorted((a, b) => a.stream - b.stream);
    element.hidden = !learners.length;
    // Apart, so that a link is not replaced under the pointer each second.
    refill(links, learners.map(entry));
    refill(times, learners.map(last));
  });
  return element;
}
