// Builds elements. Strings only ever become text nodes or attribute values, never markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    // The page's policy forbids style attributes, but not setting their properties.
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, children);
}

/** `h("p.note", {title}, "text", child)`: a tag with its classes, attributes and children. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = build(document.createElement(tag), attributes, children);
  if (classes.length) element.classList.add(...classes);
  return element;
}

export function svg(tag, attributes, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Replaces the children. False and null are left out, so that a child can be conditional. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((c) => c !== false && c != null));
  return element;
}

/** Like `fill`, but leaves equal content alone, and with it the focus and any selected text. */
export function refill(element, ...children) {
  const fresh = fill(element.cloneNode(), children);
  if (!fresh.isEqualNode(element)) element.replaceChildren(...fresh.childNodes);
}

export function labelled(text, ...controls) {
  return h("label.control", null, h("span", null, text), controls);
}

/** `options` are `[value, text]` pairs. */
export function select(attributes, options, chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, text);
  return h("select", attributes, options.map(option));
}

export function card(title, ...children) {
  return h("section.card", null, h("h2", null, title), children);
}

export function percent(share) {
  return `${100 * share}%`;
}

/** Sets a message's text, and hides it if there is none. */
export function say(element, text) {
  // A screen reader would announce it again if it were set again.
  if (element.textContent !== text) element.textContent = text;
  element.hidden = !text;
}

/** Shows a dialog until it is closed. */
export function openDialog(parent, title, ...children) {
  const dialog = h("dialog.card", { "aria-label": title }, h("h2", null, title), children);
  dialog.addEventListener("close", () => dialog.remove());
  parent.append(dialog);
  dialog.showModal();
  return dialog;
}

/** Whether the user agrees to erase something for good. */
export function confirmErasure(parent, title, yes, ...text) {
  const button = (kind, value, name) => h(kind, { onclick: () => dialog.close(value) }, name);
  const buttons = [button("button", "", "Keep"), button("button.danger", "yes", yes)];
  const dialog = openDialog(
    parent,
    title,
    h("p", null, text),
    h("div.row.tight.answers", null, buttons),
  );
  return new Promise((answer) =>
    dialog.addEventListener("close", () => answer(dialog.returnValue === "yes")),
  );
}
