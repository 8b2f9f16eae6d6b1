// The learners that have drawn from a dataset, and what they have drawn.

import { drawsPane } from "../charts/draw_charts.js";
import { link } from "../lib/address.js";
import { card, h, refill } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";

/** The dataset's learners, oldest first, each with a `name` that tells it from the others. */
export function namedLearners({ learners }) {
  const name = ({ label, rank, worker, batch_size: size, length, split }) =>
    [
      label,
      rank !== null && learners.some((other) => other.rank) && `rank ${rank}`,
      worker !== null && `worker ${worker}`,
      `${count(size)} × ${count(length)}`,
      split,
    ]
      .filter(Boolean)
      .join(", ");
  const uses = new Map();
  const named = (learner) => {
    const own = name(learner);
    const use = uses.set(own, (uses.get(own) ?? 0) + 1).get(own);
    return { ...learner, name: use > 1 ? `${own} (${use})` : own };
  };
  return learners.toSorted((a, b) => a.stream - b.stream).map(named);
}

export function learnersCard(view) {
  const lines = h("ul.learners");
  const element = card("What learners draw", lines, drawsPane(view).element);
  const line = ({ name, label, stream, host, index, rank, worker, is_last: isLast, seconds }) => {
    const href = link([view.name, "batch"], { learner: label, stream });
    const did = worker !== null ? "had read ahead to" : isLast ? "stopped after" : "was at";
    const where = rank === null ? "sampled" : `${did} batch ${count(BigInt(index))}`;
    const note = h("span.note", null, `from ${host}, ${where}, ${duration(seconds)} ago`);
    return h("li", null, h("a", { href }, name), note);
  };
  view.watch(() => {
    element.hidden = !view.dataset.learners.length;
    refill(lines, namedLearners(view.dataset).map(line));
  });
  return element;
}
