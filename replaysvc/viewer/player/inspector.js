// One picture at its full size and without loss, to zoom into and to read pixels from.

import { fill, h, labelled, openDialog, percent } from "../lib/dom.js";
import { count, exact } from "../lib/format.js";
import { Pane } from "../lib/pane.js";
import { paint, VALUE } from "../lib/rows.js";
import { viewerPath } from "../lib/server.js";

const MAX_ZOOM = 64;

export function inspect(screen, step, panel) {
  const { view, episode, field, apart } = screen;
  const { width, height } = field.layout;
  const [closed, rows] = [new AbortController(), episode.stretch(step, 1)];
  const { signal } = closed;
  const canvas = h("canvas.enlarged", { width, height, role: "img", "aria-label": "Full size" });
  const marker = h("div.marker", {
    style: { width: percent(1 / width), height: percent(1 / height) },
  });
  const sheet = h("div.sheet", null, canvas, marker);
  const port = h("div.port", null, sheet);

  const loadPicture = async (_, server) => {
    const [row] = await screen.load(server, rows, { width, budget: Number.MAX_SAFE_INTEGER });
    return () =>
      row.state === VALUE
        ? paint(canvas, row.panels[panel])
        : fill(port, "This step has been erased.");
  };
  const picture = new Pane(view, loadPicture, { signal });
  fill(picture.content, port);

  const loadPixel = async ([y, x], server) => {
    const query = { field: field.name, rows, apart, panel, y, x };
    const { arrays } = await server.frame(viewerPath(view.name, "pixel"), query);
    const values = Array.from(arrays.get("values"), (value) => exact(value, field.dtype));
    const text = arrays.get("states")[0] === VALUE ? values.join(", ") : "erased";
    return () =>
      fill(pixel.content, h("output.now", null, `y ${y}, x ${x}: `, h("strong.code", null, text)));
  };
  const pixel = new Pane(view, loadPixel, { signal, patient: true });
  const inputs = [height, width].map((size) =>
    h("input", { type: "number", min: 0, max: size - 1, required: true }),
  );
  let place;
  const pick = (y, x) => {
    place = [Math.max(0, Math.min(height - 1, y)), Math.max(0, Math.min(width - 1, x))];
    inputs.forEach((input, axis) => (input.value = place[axis]));
    Object.assign(marker.style, {
      top: percent(place[0] / height),
      left: percent(place[1] / width),
    });
    pixel.show(place);
  };
  const point = ({ clientX, clientY, buttons }) => {
    const box = canvas.getBoundingClientRect();
    if (buttons === 1)
      pick(Math.floor((clientY - box.top) / zoom), Math.floor((clientX - box.left) / zoom));
  };
  sheet.addEventListener("pointerdown", point);
  sheet.addEventListener("pointermove", point);
  const oninput = () =>
    inputs.every((input) => input.checkValidity()) && pick(...inputs.map((i) => i.valueAsNumber));

  let zoom =
    2 ** Math.floor(Math.log2(Math.min((0.8 * innerWidth) / width, (0.7 * innerHeight) / height)));
  const magnify = (factor) => {
    zoom = Math.max(1 / 8, Math.min(MAX_ZOOM, zoom * factor));
    sheet.style.width = `${width * zoom}px`;
    canvas.classList.toggle("enlarged", zoom >= 1);
    port.scrollTo(place[1] * zoom - port.clientWidth / 2, place[0] * zoom - port.clientHeight / 2);
  };
  const button = (title, onclick) => h("button", { onclick }, title);
  const controls = h(
    "div.row.controls",
    { oninput },
    button("Zoom in", () => magnify(2)),
    button("Zoom out", () => magnify(1 / 2)),
    labelled("y", inputs[0]),
    labelled("x", inputs[1]),
    pixel.element,
    button("Close", () => dialog.close()),
  );
  const dialog = openDialog(
    view.root,
    `${field.name} at step ${count(step)}`,
    controls,
    picture.element,
  );
  dialog.classList.add("inspector");
  dialog.addEventListener("close", () => closed.abort());
  pick(height >> 1, width >> 1);
  magnify(1);
  picture.show(step);
}
