// The part of the URL after the #, which says what is shown and never reaches the server.

/** `link(["train", "episodes", id], {step: 3})`. Empty options are left out. */
export function link(parts, options = {}) {
  const given = Object.entries(options).filter(([, value]) => value != null && value !== "");
  const query = String(new URLSearchParams(given));
  return `#/${parts.map(encodeURIComponent).join("/")}${query && `?${query}`}`;
}

function decode(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    // Typed by hand, with a bare %.
    return part;
  }
}

export function current() {
  const [path, ...query] = location.hash.slice(1).split("?");
  return {
    parts: path.split("/").filter(Boolean).map(decode),
    options: Object.fromEntries(new URLSearchParams(query.join("?"))),
  };
}

/** Changes the options in the URL, without loading the page again or adding to the history. */
export function remember(options) {
  history.replaceState(null, "", link(current().parts, options));
}

/** An option as a whole number in a range, or `otherwise` if it is missing or no number. */
export function whole(text, low, high, otherwise) {
  return /^-?\d+$/.test(text ?? "") ? Math.min(high, Math.max(low, Number(text))) : otherwise;
}
