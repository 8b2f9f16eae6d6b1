// The part of the URL after the #, which says what is shown, and the history of it.

// Safari refuses to change the history more than a few times a second.
const PAUSE = 350;
let [later, timer] = [{}, null];

/** Options as a query. Empty ones are left out, and an array repeats its key. */
export function queryOf(options) {
  const pairs = Object.entries(options).flatMap(([key, all]) => [all].flat().map((v) => [key, v]));
  return String(new URLSearchParams(pairs.filter(([, value]) => value != null && value !== "")));
}

/** `link(["train", "episodes", id], {step: 3})` */
export function link(parts, options = {}) {
  const query = queryOf(options);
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
  const [path, ...rest] = location.hash.slice(1).split("?");
  const query = new URLSearchParams(rest.join("?"));
  const value = (all) => (all.length > 1 ? all : all[0]);
  return {
    parts: path.split("/").filter(Boolean).map(decode),
    options: Object.fromEntries([...query.keys()].map((key) => [key, value(query.getAll(key))])),
  };
}

/** Replaces the options in the URL, without making the page again. Back undoes it. */
export function go(options) {
  history.pushState({ scroll: scrollY }, "", link(current().parts, options));
}

/** Changes some options in the URL, and adds nothing to the history. */
export function remember(changes) {
  const { parts, options } = current();
  history.replaceState(history.state, "", link(parts, { ...options, ...changes }));
}

/** As `remember`, for what changes many times a second. */
export function rememberSoon(changes) {
  Object.assign(later, changes);
  const address = location.hash;
  timer ??= setTimeout(() => {
    // A link may have been followed, whose event is still to come.
    if (location.hash.split("?")[0] === address.split("?")[0]) {
      history.replaceState({ scroll: scrollY }, "");
      remember(later);
    }
    [later, timer] = [{}, null];
  }, PAUSE);
}

/** Calls `show` now and at each new address, and then scrolls to where that one was left. */
export function onNavigation(page, show) {
  const arrive = () => {
    clearTimeout(timer);
    [later, timer] = [{}, null];
    const scroll = history.state?.scroll ?? 0;
    // The content comes later, and there must be room for it now.
    page.style.minHeight = scroll ? `${scroll + innerHeight - page.offsetTop}px` : "";
    show();
    scrollTo(0, scroll);
  };
  history.scrollRestoration = "manual";
  addEventListener("scroll", () => rememberSoon({}));
  // Before the click takes effect, since it may lead away.
  addEventListener("click", () => history.replaceState({ scroll: scrollY }, ""), true);
  addEventListener("hashchange", arrive);
  arrive();
}

/** An option as a whole number in a range, or `otherwise` if it is missing or no number. */
export function whole(text, low, high, otherwise) {
  return /^-?\d+$/.test(text ?? "") ? Math.min(high, Math.max(low, Number(text))) : otherwise;
}
