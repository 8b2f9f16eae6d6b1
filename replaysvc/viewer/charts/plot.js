// The frame that every plot shares. Marks are placed in shares of it, so it needs no resizing.

import { h, percent, svg } from "../lib/dom.js";
import { brief, number } from "../lib/format.js";

export const SIDE = 1000;

/** Round values from `low` to `high`, about `wanted` of them, and no closer than `finest`. */
export function ticks(low, high, wanted, finest = 0) {
  const rough = Math.max(finest, high / wanted - low / wanted);
  if (!(rough > 0)) return [low];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  const length = Math.min(2 * wanted, Math.floor(high / step) - first + 1) || 0;
  return Array.from({ length }, (_, index) => (first + index) * step || 0);
}

/** A scale for values from `low` to `high`: `at(value)` is a share of the height from the top. */
export function verticalScale(low, high, wanted, finest = 0) {
  if (low > high) [low, high] = [0, 1];
  const pad = high > low ? high / 16 - low / 16 : Math.abs(low) / 4 || 1;
  const [bottom, top] = [finest ? low : low - pad, high + pad];
  const at = (value) => (top / 2 - value / 2) / (top / 2 - bottom / 2);
  let values = ticks(bottom, top, wanted, finest);
  if (values.length < 2) values = ticks(bottom, top, 2 * wanted, finest);
  // Values that differ only in their last digits, such as times, are given from the lowest on.
  const base =
    values.length > 1 && Math.abs(values[0]) > 1e4 * (values[1] - values[0]) && values[0];
  const text = (value) => (base ? `+${number(value - base, 3)}` : brief(value));
  const labels = values.map((value) => [at(value), text(value)]);
  return {
    at,
    labels: base ? [...labels, [null, `from ${Number(base.toPrecision(15))}`]] : labels,
  };
}

/** A path through `[x, y]` shares, with a gap at each point that is not finite. */
export function trace(points) {
  let drawing = false;
  const place = (share) => (SIDE * share).toFixed(1);
  const commands = points.map(([x, y]) => {
    const continues = drawing;
    drawing = Number.isFinite(y);
    // The line of no length makes a lone point visible.
    return drawing ? `${continues ? "L" : "M"}${place(x)} ${place(y)}${continues ? "" : "h0"}` : "";
  });
  return commands.join("");
}

export function drawing(...marks) {
  return svg("svg", { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none" }, marks);
}

/** `across` and `down` are the axes' labels, as `[share, text]`. One without a share is a note. */
export function plot(description, { across = [], down = [] }, ...content) {
  return h(
    "div.plot",
    { role: "img", "aria-label": description },
    h(
      "div.area",
      null,
      down.map(([share, text]) =>
        share === null
          ? h("span.base", null, text)
          : h("div.rule", { style: { top: percent(share) } }, h("span", null, text)),
      ),
      h(
        across.length > 4 ? "div.ticks.many" : "div.ticks",
        null,
        across.map(([share, text]) => h("span.tick", { style: { left: percent(share) } }, text)),
      ),
      content,
    ),
  );
}
