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

/** Whether one node may be changed into the other. A link never comes to lead elsewhere. */
const isAlike = (old, fresh) =>
  old.nodeName === fresh.nodeName && old.getAttribute?.("href") === fresh.getAttribute?.("href");

function patch(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) return void (old.data = fresh.data);
  // A canvas has its size from whoever paints it.
  for (const name of old.matches("canvas") ? [] : old.getAttributeNames())
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  patchChildren(old, [...fresh.childNodes]);
}

function patchChildren(element, children) {
  const before = [...element.childNodes];
  children.forEach((fresh, at) => {
    const old = before[at];
    if (!old) element.append(fresh);
    else if (!isAlike(old, fresh)) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) patch(old, fresh);
  });
  for (const old of before.slice(children.length)) old.remove();
}

/**
 * Like `fill`, but changes only what differs. So the focus, a selection and a click that is under
 * way all outlast it. It is for content that has no listeners.
 */
export function refill(element, ...children) {
  patchChildren(element, [...fill(element.cloneNode(), children).childNodes]);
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

/** Whether the user agrees. `no` names a button, and `yes` is one. */
export function ask(parent, title, [no, yes], ...children) {
  const refuse = h("button", { type: "button", onclick: () => dialog.close() }, no);
  const onsubmit = (event) => {
    event.preventDefault();
    dialog.close("yes");
  };
  const buttons = h("div.row.tight.answers", null, refuse, yes);
  const dialog = openDialog(parent, title, h("form.stack.tight", { onsubmit }, children, buttons));
  return new Promise((answer) =>
    dialog.addEventListener("close", () => answer(dialog.returnValue === "yes")),
  );
}

/** Whether the user agrees to erase something for good. */
export const confirmErasure = (parent, title, yes, ...text) =>
  ask(parent, title, ["Keep", h("button.danger", null, yes)], h("p", null, text));
