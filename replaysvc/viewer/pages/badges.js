// What the table and an episode's page both say of an episode.

import { link } from "../lib/address.js";
import { h } from "../lib/dom.js";
import { count, exact } from "../lib/format.js";

export function stateBadges({ running, first_row: first }) {
  return [
    running ? h("span.badge.live", null, "running") : h("span.badge", null, "ended"),
    first > 0 &&
      h("span.badge.warn", { title: `Rows before ${count(first)} have been erased` }, "trimmed"),
  ];
}

export const tagLink = (name, tag) =>
  h("a.badge.tag", { href: link([name, "episodes"], { tag }) }, tag);

/** As the table's filters see it, with all its digits in the title. */
export const score = (episode) =>
  h("span", { title: exact(episode.score) }, exact(episode.shown_score));
