// Reduces a picture to the 256 colours that a GIF allows. One with no more keeps them exactly.

const SIZE = 256;
// Beyond this, near colours are merged first, which bounds the time.
const MAX_DISTINCT = 8192;
const SHIFTS = [0, 8, 16];
// Greys get boxes of their own, and narrower ones, so that depth beside a camera has no tint.
const GREY_WEIGHT = 8;

const isGrey = (colour) => colour === (colour & 255) * 0x010101;

function box(colours) {
  const spreads = SHIFTS.map((shift) => {
    let [low, high] = [255, 0];
    for (const colour of colours) {
      const level = (colour >> shift) & 255;
      [low, high] = [Math.min(low, level), Math.max(high, level)];
    }
    const weight = isGrey(colours[0]) ? GREY_WEIGHT : 1;
    return { shift, spread: weight * (high - low), middle: (low + high) / 2 };
  });
  return { colours, ...spreads.reduce((a, b) => (b.spread > a.spread ? b : a)) };
}

/** Halves the widest box of colours until there are enough boxes, or each holds one colour. */
function divide(colours) {
  const kinds = [colours.filter(isGrey), colours.filter((colour) => !isGrey(colour))];
  const boxes = kinds.filter((kind) => kind.length).map(box);
  while (boxes.length < SIZE) {
    const widest = boxes.reduce((a, b) => (b.spread > a.spread ? b : a));
    if (!widest.spread) break;
    const half = (upper) =>
      box(widest.colours.filter((c) => ((c >> widest.shift) & 255) > widest.middle === upper));
    boxes.splice(boxes.indexOf(widest), 1, half(false), half(true));
  }
  // Pillow takes a palette of all greys in rising order for none, and then misreads later frames.
  return boxes.reverse();
}

/** The `palette` of an ImageData as 256 RGB triples, and each pixel's place in it as `indices`. */
export function reduceColours({ data }) {
  let pixels = new Uint32Array(data.buffer).map((pixel) => pixel & 0xffffff);
  if (new Set(pixels).size > MAX_DISTINCT)
    pixels = pixels.map((pixel) => (isGrey(pixel) ? pixel : (pixel & 0xf8f8f8) | 0x040404));
  const [palette, places] = [new Uint8Array(3 * SIZE), new Map()];
  divide([...new Set(pixels)]).forEach(({ colours }, place) => {
    const mean = (shift) =>
      colours.reduce((sum, c) => sum + ((c >> shift) & 255), 0) / colours.length;
    palette.set(SHIFTS.map(mean).map(Math.round), 3 * place);
    for (const colour of colours) places.set(colour, place);
  });
  return { palette, indices: Uint8Array.from(pixels, (pixel) => places.get(pixel)) };
}
